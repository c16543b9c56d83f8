"""`launcher eval`."""

import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.arguments import Json, Overrides, Site, Which
from launcher.cli.output.follow import announce, conclude, follow
from launcher.cli.output.printing import say
from launcher.errors import RequestError
from launcher.launch.allocation import Machine
from launcher.launch.checks.preflight import can_write
from launcher.launch.placement import place
from launcher.launch.submit import submit_new
from launcher.runs import checkpoints, files
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.lookup import find_run
from launcher.runs.metrics import by_class, summary
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job


def evaluate(
    target: Annotated[str, typer.Argument(metavar="JOB|RUN", help="A job file, or a run.", show_default=False)],
    overrides: Overrides = None,
    checkpoint: Which = None,
    json: Json = False,
    submit: Annotated[bool, typer.Option("--submit", help="Queue it as a run of its own, like `submit`.")] = False,
    site: Site = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw the predictions in this folder.")] = None,
) -> None:
    """Score a run's checkpoint, or a job's `model.weights`, on the validation set."""
    job, source = _what_to_score(target, overrides or [], checkpoint, site)
    if draw:
        job = _drawing(job, overrides or [], draw, submit)
    job, notices = place(job.changed(name=f"{job.name}-eval", copy_to=None), Machine.here(job), local=not submit)
    if submit:
        submission = submit_new(job, notices, None, "eval", source)
        return _print_score(submission, json) if json else announce(submission, wait=False)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # as Ctrl-C: stop the ranks, and tidy up
    job = job.changed(launch={"max_restarts": 0})
    scratch = Path(tempfile.mkdtemp(prefix="launcher-eval-"))
    try:
        _print_score(submit_new(job, notices, scratch, "eval", source), json)
        if draw:
            _hand_over(RunDirectory(scratch).predictions, draw)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _drawing(job: Job, overrides: list[str], folder: Path, submit: bool) -> Job:
    if submit:
        raise RequestError("--draw is for an evaluation here. With --submit, train.draw=all fills its predictions/.")
    if not can_write(folder.absolute()) or any(folder.glob("*")):
        raise RequestError(f"--draw: {folder} is not empty, or cannot be written. Give a new folder.")
    is_counted = any(re.match(r"(?is)train(\.draw=|=.*\bdraw:)", text) for text in overrides)
    return job if is_counted else job.changed(train={"draw": "all"})


def _hand_over(drawn: Path, folder: Path) -> None:
    if not drawn.exists():
        return say("Nothing was drawn: train.draw is 0, or your task has no method `draw`.")
    shutil.copytree(drawn, folder, dirs_exist_ok=True)
    say(f"The predictions are in {folder}.")


def _what_to_score(
    target: str, overrides: list[str], checkpoint: str | None, site: str | None
) -> tuple[Job, RunDirectory | None]:
    is_job = Path(target).is_file() or target.lower().endswith((".yaml", ".yml"))
    run = None if is_job else find_run(target)
    job = run.job(overrides) if run else load_job(target, overrides, site=site)
    if job.command:
        raise RequestError(f"{target} runs a command of its own. Only the built-in trainer's models can be scored.")
    if run and (checkpoint or job.model.weights == run.job().model.weights):
        weights = checkpoints.choose(run, checkpoint or "best")
    elif checkpoint not in (None, "best", "latest"):
        weights = Path(str(checkpoint)).absolute()
    elif checkpoint and job.model.weights and RunDirectory(Path(job.model.weights)).exists():
        weights = checkpoints.choose(RunDirectory.open(Path(job.model.weights)), checkpoint)
    elif job.model.weights and not checkpoint:
        return job, run
    else:
        raise RequestError(
            f"{target} has no weights to score. Give a run, --checkpoint PATH or model.weights=pretrained."
        )
    # What applied to the weights that the run started from does not apply to its own.
    own = {"strip_prefix": None, "partial": False} if weights.is_dir() else {}
    return job.changed(model={"weights": str(weights)} | own), run


def _print_score(submission: Submission, json: bool) -> None:
    status = follow(submission, metrics=False)
    if status.state == "failed" and any(event.get("status") == 2 for event in submission.events()):
        say(next(event["last_line"] for event in submission.events() if event.get("status") == 2))
        raise typer.Exit(2)
    if status.state != "completed":
        conclude(submission, status)
    record = files.read_records(submission.run.metrics)[-1]
    print(files.as_json(record) if json else summary(record))
    for name, score in ({} if json else by_class(record)).items():
        print(f"  IoU {score:>6}  {name}")
