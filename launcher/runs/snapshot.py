"""The copy of the code that a run executes, so that an edit made while it queues changes nothing."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.provenance import git, record_provenance
from launcher.spec.job import Job

PACKAGE = Path(__file__).parents[1]
ABOUT = ".snapshot.json"
MAX_FILE_BYTES = 10 * 2**20
MAX_BYTES = 100 * 2**20
MAX_FILES = 10_000


@dataclass(frozen=True)
class Snapshot:
    """Where a run's code is."""

    root: Path  # first on PYTHONPATH
    start: Path  # the job's workdir: its copy under `root`, or outside git the original
    checkout: Path | None  # what `root` is a copy of

    def copy_of(self, word: str) -> str:
        """For the absolute path of a script in the checkout, that of its copy."""
        if self.checkout and word.endswith((".py", ".sh")) and Path(word).is_absolute():
            with contextlib.suppress(ValueError):
                return str(self.root / Path(word).resolve().relative_to(self.checkout))
        return word

    @property
    def scripts(self) -> Path:
        return self.root / PACKAGE.name / "launch"

    @classmethod
    def planned(cls, job: Job, run: RunDirectory) -> "Snapshot":
        workdir = Path(job.workdir).resolve()
        checkout = checkout_of(workdir)
        return cls(run.code, run.code / workdir.relative_to(checkout) if checkout else workdir, checkout)

    @classmethod
    def of(cls, run: RunDirectory) -> "Snapshot":
        about = files.read_record(run.code / ABOUT)
        return cls(run.code, run.code / about["start"], Path(about["checkout"]) if about.get("checkout") else None)


def checkout_of(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")
    # A folder that git ignores has no files to copy, whatever is above it.
    return Path(top) if top and not git(folder, "check-ignore", ".") else None


def take_snapshot(job: Job, run: RunDirectory) -> list[str]:
    """Make or replace `code/`. Returns what the user should know."""
    copy = files.scratch_beside(run.code)
    code, workdir = Snapshot.planned(job, run), Path(job.workdir).resolve()
    checkout = code.checkout
    if checkout and (checkout / PACKAGE.name).is_dir() and not (checkout / PACKAGE.name / "launch/rank.sh").exists():
        raise RequestError(f"{checkout / PACKAGE.name} has the name of this package, which would hide it. Rename it.")
    _copy_launcher(copy)
    notices = []
    if checkout:
        notices += _copy_checkout(checkout, copy, workdir, _left_out(job, run, workdir))
    elif job.command or job.own_modules:
        notices.append(f"{workdir} is not tracked by git, so your code runs in place: later edits will reach this run.")
    about = {
        "start": str(code.start.relative_to(run.code) if checkout else code.start),
        "checkout": checkout and str(checkout),
        "paths": [str(path) for path in _contents(copy)],
    }
    files.replace_records(copy / ABOUT, [about])
    if run.code.exists():
        _keep_output(run.code, copy)
        run.code.rename(run.last_submission().path / "earlier-code")
    copy.rename(run.code)
    record_provenance(run, checkout, _left_out(job, run, workdir))
    return notices


def _contents(copy: Path, below: Path = Path()) -> Iterator[Path]:
    """Parents first, not following links, and without our own files."""
    for entry in sorted((copy / below).iterdir()) if (copy / below).is_dir() else ():
        path = below / entry.name
        if entry.name != "__pycache__" and str(path) not in (PACKAGE.name, ABOUT):
            yield path
            if not entry.is_symlink():
                yield from _contents(copy, path)


def _keep_output(old: Path, new: Path) -> None:
    """What a command wrote to relative paths, such as its checkpoints, moves on with it."""
    copied = set(files.read_record(old / ABOUT).get("paths", ()))
    for path in _contents(old):
        if str(path) not in copied and not any((new / parent).is_symlink() for parent in path.parents[:-1]):
            if (new / path).is_symlink():  # to an ignored namesake in the checkout
                (new / path).unlink()
            if not (new / path).exists():
                (new / path).parent.mkdir(parents=True, exist_ok=True)
                (old / path).rename(new / path)


def borrow_snapshot(source: RunDirectory, run: RunDirectory) -> None:
    """This release's launcher, with links to the user's code as `source` ran it."""
    _copy_launcher(run.code)
    for entry in source.code.iterdir():
        if entry.name != PACKAGE.name:
            (run.code / entry.name).symlink_to(entry)


def _copy_launcher(copy: Path) -> None:
    # Times and bytecode are kept, so that a thousand ranks do not each compile the package. Modes are not: an
    # installed package may be read-only.
    for source in PACKAGE.rglob("*"):
        relative = source.relative_to(PACKAGE)
        if source.is_file() and relative.parts[0] != "shipped" and source.suffix in (".py", ".pyc", ".sh", ".css"):
            _copy_file(source, copy / PACKAGE.name / relative, executable=False)


def _copy_file(source: Path, target: Path, executable: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    times = source.stat()
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
    if executable:
        mode = target.stat().st_mode
        target.chmod(mode | (mode & 0o444) >> 2)


def _left_out(job: Job, run: RunDirectory, workdir: Path) -> set[Path]:
    """Runs, data and the key, which are neither copied nor linked."""
    folders = [run.path, Path(job.runs_dir), *([Path(job.checkpoint.key_file)] if job.checkpoint.key_file else [])]
    if job.data.root and Path(job.data.root).is_absolute():
        folders += [Path(job.data.root, split) for split in ("", *job.task_spec.data_folders(job))]
    return {folder.resolve() for folder in folders} - {workdir, *workdir.parents}


def _unignored(checkout: Path, left_out: set[Path]) -> Iterator[Path]:
    prefixes = tuple(f"{folder}/" for folder in left_out)
    for name in git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]:
        if f"{checkout}/{name}/".startswith(prefixes):
            continue
        path = checkout / name
        if path.is_symlink() and path.resolve() in left_out:
            continue
        if path.is_file():
            yield path
        elif not path.is_symlink() and (path / ".git").exists():
            yield from _unignored(path, left_out)


def _copy_checkout(checkout: Path, copy: Path, workdir: Path, left_out: set[Path]) -> list[str]:
    sizes = {path: path.stat().st_size for path in _unignored(checkout, left_out | {checkout / PACKAGE.name})}
    folders = {workdir, *workdir.parents}
    (copy / workdir.relative_to(checkout)).mkdir(parents=True, exist_ok=True)
    linked, total = [], 0
    # Scripts first, then the smallest: if something must stay behind, let it be data.
    for count, path in enumerate(sorted(sizes, key=lambda path: (path.suffix not in (".py", ".sh"), sizes[path]))):
        if sizes[path] > MAX_FILE_BYTES or total + sizes[path] > MAX_BYTES or count >= MAX_FILES:
            linked.append(path)
            continue
        total += sizes[path]
        _copy_file(path, copy / path.relative_to(checkout), os.access(path, os.X_OK))
        folders.update(path.parents)
    for folder in folders - set(checkout.parents):
        for entry in folder.iterdir():
            twin = copy / entry.relative_to(checkout)
            if entry.name not in (".git", "__pycache__") and entry not in left_out and not os.path.lexists(twin):
                # A link within the checkout becomes one within the copy.
                inner = entry.is_symlink() and entry.resolve().is_relative_to(checkout) and entry.resolve() in folders
                twin.symlink_to(os.path.relpath(entry.resolve(), folder) if inner else entry)
    if not linked:
        return []
    return [
        f"{len(linked)} file(s), such as {linked[-1].relative_to(checkout)}, are linked and not copied: a snapshot "
        f"holds {MAX_FILES} files and {MAX_BYTES >> 20} MB, at most {MAX_FILE_BYTES >> 20} MB each."
    ]
