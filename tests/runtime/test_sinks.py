import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from driving import ENV, records, write_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.runs.directory import RunDirectory, Submission
from launcher.runtime import reporter as reporter_module
from launcher.runtime.reporter import Reporter
from launcher.runtime.sinks import Sink
from launcher.spec.parse.load import load_job


@pytest.fixture
def run():
    (run := RunDirectory(Path("run").absolute())).claim()
    return run


def new_attempt(run, writes=True):
    submission = Submission(run, 1)
    return closing(Reporter(load_job(write_job("job.yaml")), submission, submission.claim_attempt(), writes))


def report_losses(reporter, start, losses):
    reporter.begin(start, 10, validation_pending=False)
    for step, loss in enumerate(losses, start + 1):
        reporter.metrics("train", step, step / 10, {"loss": loss})


def test_the_built_in_sinks_get_every_record_and_drop_the_steps_that_an_attempt_repeats(run, capsys):
    for start, losses in ((0, [4.0, 3.0, 2.0]), (1, [1.0])):
        with new_attempt(run) as reporter:
            report_losses(reporter, start, losses)
    assert [(record["step"], record["loss"]) for record in records(run.metrics)] == [(1, 4.0), (2, 1.0)]
    curves = EventAccumulator(str(run.tensorboard)).Reload()
    assert curves.Tags()["scalars"] == ["train/loss"]
    assert [(point.step, point.value) for point in curves.Scalars("train/loss")] == [(1, 4.0), (2, 1.0)]
    assert capsys.readouterr().out.count("train step") == 4


def test_a_rank_other_than_zero_writes_nothing(run, capsys):
    with new_attempt(run, writes=False) as reporter:
        report_losses(reporter, 0, [1.0])
    assert not records(run.metrics) and not any(run.tensorboard.iterdir()) and not capsys.readouterr().out
    assert not run.last_attempt().progress_file.exists()


def test_a_new_sink_needs_one_method_and_is_fenced_off_by_a_newer_attempt(run, monkeypatch):
    class CsvSink(Sink):
        def metrics(self, record):
            with (self.attempt.fenced_run.path / f"{self.job.name}.csv").open("a") as file:
                print(record["split"], record["step"], record["loss"], sep=",", file=file)

    monkeypatch.setattr(reporter_module, "SINK_CLASSES", [CsvSink])
    with new_attempt(run) as reporter:
        report_losses(reporter, 0, [2.0, 1.0])
        Submission(run, 1).claim_attempt()
        with pytest.raises(FileNotFoundError):
            reporter.metrics("train", 3, 0.3, {"loss": 0.5})
    assert (run.path / "job.csv").read_text() == "train,1,2.0\ntrain,2,1.0\n"


def test_the_heartbeat_reports_progress_without_torch():
    script = (
        "import pathlib, sys; from launcher.runtime.heartbeat import Heartbeat;"
        "Heartbeat(pathlib.Path('progress.json')).complete_step(7); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | ENV, check=True, timeout=60)
    assert records("progress.json")[0]["step"] == 7
