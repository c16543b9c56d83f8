"""`metrics.jsonl`."""

from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record

POSITION = ("split", "step", "epoch", "time")
OF_CLASS = "iou/"
FORMATS = {"loss": ".4f", "lr": ".4g", "samples_per_second": ".1f"}


def forget_after(run: RunDirectory, step: int, validation_pending: bool) -> None:
    """Drop the lines of steps that are about to be repeated, so that a curve holds no step twice."""
    records = files.read_records(run.metrics)
    repeated = ("val", step) if validation_pending else None
    kept = [record for record in records if record["step"] <= step and (record["split"], record["step"]) != repeated]
    if len(kept) < len(records):
        files.replace_records(run.metrics, kept)


def latest(run: RunDirectory) -> dict[str, Record]:
    """By split, from the end of the file. A command may have written it, in any way."""
    records = files.parse_records(line.encode() for line in files.last_lines(run.metrics))
    return {str(record.get("split", "")): record for record in records}


def values_of(record: Record) -> dict[str, str]:
    def shown(name: str, value: object) -> str:
        if isinstance(value, float):
            return format(value, FORMATS.get(name, ".2f" if abs(value) >= 1 else ".4g"))
        return "not finite" if value is None else str(value)

    return {
        name: shown(name, value) for name, value in record.items() if name not in POSITION and not is_of_class(name)
    }


def is_of_class(name: str) -> bool:
    """There can be hundreds, so they are shown apart."""
    return name.startswith(OF_CLASS)


def by_class(record: Record) -> dict[str, str]:
    scores = {name.removeprefix(OF_CLASS): value for name, value in record.items() if is_of_class(name)}
    return {name: f"{value:.2f}" if isinstance(value, int | float) else "absent" for name, value in scores.items()}


def summary(record: Record) -> str:
    epoch = [f"epoch {record['epoch']:.2f}"] if isinstance(record.get("epoch"), int | float) else []
    values = (f"{name} {value}" for name, value in values_of(record).items())
    return "  ".join([f"{record.get('split', '')!s:5} step {record.get('step', '?')}", *epoch, *values])
