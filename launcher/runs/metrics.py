"""Reading, trimming and formatting the records in a run's `metrics.jsonl`."""

from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.files import Record
from launcher.runs.records import is_amount

POSITION_FIELDS = ("split", "step", "epoch", "time")  # the fields that place a record in the run and are not metrics
CLASS_SCORE_PREFIX = "iou/"  # the prefix of a metric that scores a single class
NUMBER_FORMATS = {"loss": ".4f", "lr": ".4g", "samples_per_second": ".1f"}


def drop_records_after(run: RunDirectory, step: int, validation_pending: bool) -> None:
    """Drop the records after `step`, which a resumed run will write again, so that a curve holds no step twice.

    With `validation_pending`, the validation of `step` itself will be repeated, so its record is dropped too.
    """
    repeated = ("val", step) if validation_pending else None

    def is_kept(line: bytes) -> bool:
        record = files.parse_record(line) or {}
        at = record.get("step")
        return isinstance(at, int | float) and at <= step and (record.get("split"), at) != repeated

    if not all(map(is_kept, files.read_lines(run.metrics))):
        files.replace_file(run.metrics, (line + b"\n" for line in files.read_lines(run.metrics) if is_kept(line)))


def latest_by_split(run: RunDirectory) -> dict[str, Record]:
    """Return the last record of each split, such as `train` and `val`, reading only the end of the file.

    A user's own command may have written the file, so a record can lack any field.
    """
    records = files.parse_records(line.encode() for line in files.last_lines(run.metrics))
    return {str(record.get("split", "")): record for record in records}


def format_values(record: Record) -> dict[str, str]:
    """Return the record's metrics as text by name, without its position fields and per-class scores."""
    return {name: _format_value(name, value) for name, value in record.items() if is_overall_metric(name)}


def _format_value(name: str, value: object) -> str:
    if isinstance(value, float):
        return format(value, NUMBER_FORMATS.get(name, ".2f" if abs(value) >= 1 else ".4g"))
    return "not finite" if value is None else str(value)


def is_overall_metric(name: str) -> bool:
    """Return False for a position field, and for per-class scores, which are shown apart as there can be hundreds."""
    return name not in POSITION_FIELDS and not name.startswith(CLASS_SCORE_PREFIX)


def format_class_scores(record: Record) -> dict[str, str]:
    """Return the record's per-class scores as text, by the name of the class."""
    scores = {
        name.removeprefix(CLASS_SCORE_PREFIX): value
        for name, value in record.items()
        if name.startswith(CLASS_SCORE_PREFIX)
    }
    return {name: f"{value:.2f}" if is_amount(value) else "absent" for name, value in scores.items()}


def format_record(record: Record) -> str:
    """Return the record as one line of text, such as `val   step 40  epoch 2.00  top1 71.30`."""
    epoch = [f"epoch {record['epoch']:.2f}"] if is_amount(record.get("epoch")) else []
    values = (f"{name} {value}" for name, value in format_values(record).items())
    return "  ".join([f"{record.get('split', '')!s:5} step {record.get('step', '?')}", *epoch, *values])
