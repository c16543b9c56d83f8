"""`metrics.jsonl`."""

from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record

POSITION = ("split", "step", "epoch", "time")
FORMATS = {"loss": ".4f", "lr": ".4g", "samples_per_second": ".1f"}


def forget_after(run: RunDirectory, step: int, owes_validation: bool) -> None:
    """Drop the lines of steps that are about to be repeated, so that a curve holds no step twice."""
    records = files.read_records(run.metrics)
    repeated = ("val", step) if owes_validation else None
    kept = [record for record in records if record["step"] <= step and (record["split"], record["step"]) != repeated]
    if len(kept) < len(records):
        files.replace_records(run.metrics, kept)


def summary(record: Record) -> str:
    values = [
        f"{name} {format(value, FORMATS.get(name, '.2f')) if isinstance(value, float) else value}"
        for name, value in record.items()
        if name not in POSITION
    ]
    line = "  ".join([f"{record['split']:5} step {record['step']}", f"epoch {record['epoch']:.2f}", *values])
    return line.replace(" None", " not finite")
