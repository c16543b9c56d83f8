from pathlib import Path

from launcher.runs.directory import RunDirectory
from launcher.runs.metrics import drop_records_after


def test_resuming_drops_the_later_records_and_the_damaged_ones():
    run, kept = RunDirectory(Path()), b'{"split": "train", "step": 4}\n'
    run.metrics.write_bytes(kept + b'{"step": "x"}\n[]\n\xff\n{"split": "val", "step": 4}\n{"step": 5}\n{"spl')
    drop_records_after(run, 4, validation_pending=True)
    assert run.metrics.read_bytes() == kept
