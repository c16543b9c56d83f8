"""`launcher eval`."""

import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from launcher.cli.arguments import CheckpointName, Json, Overrides, Site
from launcher.cli.output.follow import follow, report_outcome, report_submitted
from launcher.cli.output.printing import say
from launcher.errors import RequestError
from launcher.launch.allocation import Machine
from launcher.launch.checks.preflight import can_write
from launcher.launch.placement import place_job
from launcher.launch.submit import submit_new
from launcher.runs import checkpoints, files
from launcher.runs.directory import EXIT_BAD_REQUEST, RunDirectory, Submission
from launcher.runs.lookup import find_run
from launcher.runs.metrics import format_class_scores, format_record
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job


def evaluate(
    target: Annotated[str, Argument(metavar="JOB|RUN", help="The job file or the run whose model is scored.")],
    overrides: Overrides = None,
    checkpoint: CheckpointName = None,
    json: Json = False,
    submit: Annotated[bool, Option("--submit", help="Queue the evaluation as a run of its own.")] = False,
    site: Site = None,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Save pictures of the predictions in DIR.")] = None,
) -> None:
    """Score a run's checkpoint, or a job's `model.weights`, on the validation set."""
    job, source = _job_to_evaluate(target, overrides or [], checkpoint, site)
    if draw:
        job = _with_drawing(job, overrides or [], draw, submit)
    job, notices = place_job(job.changed(name=f"{job.name}-eval", copy_to=None), Machine.here(job), local=not submit)
    if submit:
        submission = submit_new(job, notices, None, "eval", source)
        return _print_score(submission, json) if json else report_submitted(submission, wait=False)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # act like Ctrl-C, which stops the ranks and cleans up
    job = job.changed(launch={"max_restarts": 0})
    scratch = Path(tempfile.mkdtemp(prefix="launcher-eval-"))
    try:
        _print_score(submit_new(job, notices, scratch, "eval", source), json)
        if draw:
            _copy_drawings(RunDirectory(scratch).predictions, draw)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _with_drawing(job: Job, overrides: list[str], folder: Path, submit: bool) -> Job:
    """Check `--draw`, and return `job` set to draw every prediction, unless `overrides` set `train.draw`."""
    if submit:
        raise RequestError("--draw is for an evaluation here. With --submit, train.draw=all fills its predictions/.")
    if not can_write(folder.absolute()) or any(folder.glob("*")):
        raise RequestError(f"--draw: {folder} is not empty, or cannot be written. Give a new folder.")
    sets_draw = any(re.match(r"(?is)train(\.draw=|=.*\bdraw:)", text) for text in overrides)
    return job if sets_draw else job.changed(train={"draw": "all"})


def _copy_drawings(drawn: Path, folder: Path) -> None:
    """Copy the pictures that the evaluation wrote in the folder `drawn` to the user's `folder`."""
    if not drawn.exists():
        return say("Nothing was drawn: train.draw is 0, or your task has no method `draw`.")
    shutil.copytree(drawn, folder, dirs_exist_ok=True)
    say(f"The predictions are in {folder}.")


def _job_to_evaluate(
    target: str, overrides: list[str], checkpoint: str | None, site: str | None
) -> tuple[Job, RunDirectory | None]:
    """Return a job whose `model.weights` are the weights to score, and the run if `target` names a run."""
    is_job = Path(target).is_file() or target.lower().endswith((".yaml", ".yml"))
    run = None if is_job else find_run(target)
    job = run.job(overrides) if run else load_job(target, overrides, site=site)
    if job.command:
        raise RequestError(f"{target} runs a command of its own. Only the built-in trainer's models can be scored.")
    if run and (checkpoint or job.model.weights == run.job().model.weights):
        weights = checkpoints.find_checkpoint(run, checkpoint or "best")
    elif checkpoint not in (None, "best", "latest"):
        weights = Path(str(checkpoint)).absolute()
    elif checkpoint and job.model.weights and RunDirectory(Path(job.model.weights)).exists():
        weights = checkpoints.find_checkpoint(RunDirectory.open(Path(job.model.weights)), checkpoint)
    elif job.model.weights and not checkpoint:
        return job, run
    else:
        advice = "Give a run, --checkpoint PATH or model.weights=pretrained."
        raise RequestError(f"{target} has no weights to score. {advice}")
    # These options describe the weights that the run started from, and do not apply to the run's own checkpoints.
    reset = {"strip_prefix": None, "partial": False} if weights.is_dir() else {}
    return job.changed(model={"weights": str(weights)} | reset), run


def _print_score(submission: Submission, json: bool) -> None:
    """Wait for an evaluation, and print its scores. If a rank refused the request, print why and exit with 2."""
    status = follow(submission, metrics=False)
    refusals = [event for event in submission.events() if event.get("status") == EXIT_BAD_REQUEST]
    if status.state == "failed" and refusals:
        say(refusals[0]["last_line"])
        raise Exit(2)
    if status.state != "completed":
        report_outcome(submission, status)
    record = files.read_records(submission.run.metrics)[-1]
    print(files.as_json(record) if json else format_record(record))
    if not json:
        for name, score in format_class_scores(record).items():
            print(f"  IoU {score:>6}  {name}")
