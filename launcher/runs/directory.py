"""The layout of a run directory. docs/run-directory.md describes it."""

import dataclasses
import itertools
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.files import Record
from launcher.runs.owner import Owner
from launcher.spec.job import Job
from launcher.spec.parse.dump import dump_job
from launcher.spec.parse.load import load_job

FORMAT = 1
EXIT_STOPPED = 75  # a rank's exit status for "saved, continue me": EX_TEMPFAIL
EXIT_BAD_REQUEST, EXIT_UNRECOVERABLE = 2, 3  # the trainer's, for failures that a restart would repeat


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunDirectory":
        run = cls(path.resolve())
        if not run.exists():
            raise RequestError(f"{path} is not a run directory: it has no run.json. Give the path that submit printed.")
        if (found := run.about().get("format")) != FORMAT:
            raise RequestError(
                f"{path}/run.json has format {found}, but this release reads {FORMAT}. Upgrade launcher."
            )
        return run

    @classmethod
    def unused(cls, job: Job) -> "RunDirectory":
        """A place for a new run of `job`. Nothing is made."""
        stem = re.sub(r"[^\w.+-]+", "-", job.name).strip(".-")[:60] or "run"
        stem += time.strftime("-%Y%m%d-%H%M%S")
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return cls(next(path for name in names if not (path := Path(job.runs_dir, name).resolve()).exists()))

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def about(self) -> Record:
        return files.read_record(self.path / "run.json")

    def claim(self) -> None:
        """Make the folders. Of several processes that try, all but one get FileExistsError."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in ("submissions", "attempts", "logs", "checkpoints", "tensorboard"):
            (self.path / folder).mkdir()
        # Keeps a run out of the user's commits, and so out of the snapshots of later runs.
        (self.path / ".gitignore").write_text("*\n")
        self.metrics.touch()

    def describe(self, job: Job, purpose: str) -> None:
        """The last step in making a run: from here on it opens."""
        self.store_job(job)
        for folder in job.task_spec.cache_folders(job):
            with suppress(OSError):  # the trainer says so, if it cannot cache
                folder.mkdir(parents=True, exist_ok=True)  # now, since a container can only mount what exists
        about = {"format": FORMAT, "name": job.name, "purpose": purpose, "created": time.time()}
        files.replace_records(self.path / "run.json", [about])

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    @property
    def compression(self) -> Path:
        return self.path / "compression.json"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def job(self, overrides: Iterable[str] = ()) -> Job:
        return load_job(self.job_file, overrides)

    def store_job(self, job: Job, defaults: bool = True) -> None:
        files.replace_file(self.job_file, dump_job(job, defaults).encode())

    def _highest(self, folder: str) -> int:
        numbers = (int(entry.name) for entry in (self.path / folder).glob("*") if entry.name.isdecimal())
        return max(numbers, default=0)

    def last_submission(self) -> "Submission":
        """Numbered 0 if there is none."""
        return Submission(self, self._highest("submissions"))

    def last_attempt(self) -> "Attempt":
        """Numbered 0 if there is none."""
        return Attempt(self, self._highest("attempts"))

    def job_ids(self) -> list[str]:
        owners = (Submission(self, number + 1).owner() for number in range(self.last_submission().number))
        return list(dict.fromkeys(owner.job_id for owner in owners if owner.job_id))


@dataclass(frozen=True)
class Submission:
    """One `submit`, `resume`, `run` or bare `train` on a run."""

    run: RunDirectory
    number: int

    @property
    def path(self) -> Path:
        return self.run.path / "submissions" / str(self.number)

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def log(self) -> Path:
        """What `setup`, the supervisor and Slurm print."""
        return self.path / "supervisor.log"

    @property
    def setup_failure_file(self) -> Path:
        """The file in which the batch script leaves its message if a line of `setup` fails."""
        return self.path / "setup-failure"

    @property
    def cancel_file(self) -> Path:
        return self.path / "cancel"

    def next(self) -> "Submission":
        return Submission(self.run, self.number + 1)

    def claim(self, owner: Owner) -> None:
        """Take this number, with an owner from the first moment. Only one of several who try succeeds."""
        scratch = files.scratch_beside(self.path)
        scratch.mkdir(parents=True)
        files.replace_records(scratch / "owner.json", [dataclasses.asdict(owner)])
        try:
            scratch.rename(self.path)
        except OSError:
            shutil.rmtree(scratch)
            raise RequestError(f"{self.run.path} has just been started by another process. See its status.") from None

    def owner(self) -> Owner:
        stored = files.read_record(self.path / "owner.json")
        return Owner(**{field.name: stored[field.name] for field in dataclasses.fields(Owner) if field.name in stored})

    def set_owner(self, owner: Owner) -> None:
        files.replace_records(self.path / "owner.json", [dataclasses.asdict(owner)])

    def record(self, event: str, **details: Any) -> None:
        files.append_record(self.run.events, {"time": time.time(), "event": event, "submission": self.number} | details)

    def events(self) -> list[Record]:
        return [event for event in files.read_records(self.run.events) if event.get("submission") == self.number]

    def dependencies(self) -> list[str]:
        """The runs that it was to follow, if it never started."""
        if self.log.exists():
            return []
        paths = (path for event in self.events() for path in event.get("after", ()))
        return [path for path in paths if RunDirectory(Path(path)).exists()]

    def state_events(self) -> list[Record]:
        """Only the events that the state is derived from. A long run has thousands of others, not worth parsing."""
        lines = self.run.events.read_bytes().splitlines() if self.run.events.exists() else []
        found = files.parse_records(line for line in lines if b'"attempt_started"' in line or b'"ended"' in line)
        return [event for event in found if event.get("submission") == self.number]

    def events_with_predecessors(self) -> list[Record]:
        """With those of the submissions that this one succeeded without the user's doing."""
        events = self.events()
        succeeds = any(event.get("successor") for event in events)
        return Submission(self.run, self.number - 1).events_with_predecessors() + events if succeeds else events

    def claim_attempt(self, after: "Attempt | None" = None) -> "Attempt":
        """Take the next number, and fence off every earlier attempt. FileExistsError: `after` has been superseded."""
        attempt = (after or self.run.last_attempt()).next()
        attempt.path.mkdir(parents=True)
        attempt.gate.mkdir()
        for gate in self.run.path.glob(f"attempts/*/{attempt.gate.name}"):
            if int(gate.parent.name) < attempt.number:
                gate.rmdir()
        for folder in (attempt.log(0).parent, self.run.checkpoints):
            folder.mkdir(exist_ok=True)
        return attempt


@dataclass(frozen=True)
class Attempt:
    """One start of the ranks."""

    run: RunDirectory
    number: int

    @property
    def path(self) -> Path:
        return self.run.path / "attempts" / str(self.number)

    @property
    def gate(self) -> Path:
        """An empty folder, which the next attempt removes."""
        return self.path / "gate"

    @property
    def fenced_run(self) -> RunDirectory:
        """The run, by a path that leads in and out of the gate.

        After a node is lost, the old ranks can still be running. If they first looked for a successor and then wrote,
        they could be frozen between the two. With this path the look is part of each system call.
        """
        return RunDirectory(self.gate / ".." / ".." / "..")

    def fenced(self, submission: Submission) -> Submission:
        return Submission(self.fenced_run, submission.number)

    def is_superseded(self) -> bool:
        return self.next().path.exists()

    @property
    def stop_file(self) -> Path:
        return self.path / "stop"

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.json"

    @property
    def trace(self) -> Path:
        return self.path / "trace.json"

    @property
    def starter_log(self) -> Path:
        """What the program that starts the ranks prints."""
        return self.path / "starter.log"

    def log(self, rank: int) -> Path:
        # rank.sh spells this name too.
        return self.run.path / "logs" / f"attempt-{self.number}.rank-{rank}.log"

    def failure_file(self, rank: int) -> Path:
        # rank.sh spells this name too.
        return self.path / f"rank-{rank}.failure.json"

    def logged_ranks(self) -> list[int]:
        names = self.log(0).parent.glob(f"attempt-{self.number}.rank-*.log")
        return sorted(int(name.stem.rpartition("-")[2]) for name in names)

    def next(self) -> "Attempt":
        return Attempt(self.run, self.number + 1)
