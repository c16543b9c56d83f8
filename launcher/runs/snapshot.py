"""The snapshot: the copy of the code that a run executes, so that later edits do not reach the run."""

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

PACKAGE_DIR = Path(__file__).parents[1]
SNAPSHOT_FILE = (
    ".snapshot.json"  # the file in a snapshot that records its `start`, its `checkout` and the `paths` it began with
)
MAX_FILE_BYTES = 10 * 2**20
MAX_TOTAL_BYTES = 100 * 2**20
MAX_FILES = 10_000


@dataclass(frozen=True)
class Snapshot:
    """The locations of a run's snapshot and of the git checkout that it was copied from."""

    root: Path  # the run's `code/` folder, which comes first on PYTHONPATH
    start: Path  # where the ranks start: the copy of the job's workdir under `root`, or outside git the workdir itself
    checkout: Path | None  # the git checkout that `root` is a copy of, if there is one

    def redirect_to_copy(self, argument: str) -> str:
        """If a command's `argument` is the absolute path of a script in the checkout, return the path of its copy.

        Return any other argument unchanged.
        """
        if self.checkout and argument.endswith((".py", ".sh")) and Path(argument).is_absolute():
            with contextlib.suppress(ValueError):
                return str(self.root / Path(argument).resolve().relative_to(self.checkout))
        return argument

    @property
    def scripts(self) -> Path:
        """The folder with the snapshot's copies of the launcher's shell scripts, such as rank.sh."""
        return self.root / PACKAGE_DIR.name / "launch"

    @classmethod
    def planned(cls, job: Job, run: RunDirectory) -> "Snapshot":
        """Return the locations that a snapshot of `job` in `run` would have. Nothing is copied."""
        workdir = Path(job.workdir).resolve()
        checkout = checkout_of(workdir)
        return cls(run.code, run.code / workdir.relative_to(checkout) if checkout else workdir, checkout)

    @classmethod
    def from_run(cls, run: RunDirectory) -> "Snapshot":
        """Return the locations of the snapshot that `run` already has."""
        record = files.read_record(run.code / SNAPSHOT_FILE)
        return cls(run.code, run.code / record["start"], Path(record["checkout"]) if record.get("checkout") else None)


def checkout_of(folder: Path) -> Path | None:
    """Return the root of the git checkout that holds `folder`, or None if there is none or git ignores `folder`."""
    top = git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")
    # A folder that git ignores has no files to copy, even if a checkout is above it.
    return Path(top) if top and not git(folder, "check-ignore", ".") else None


def take_snapshot(job: Job, run: RunDirectory) -> list[str]:
    """Copy the launcher and the job's git checkout to the run's `code/`, and return notices for the user.

    An earlier snapshot moves to `earlier-code/` in the last submission's folder.
    """
    copy = files.temporary_sibling(run.code)
    workdir = Path(job.workdir).resolve()
    checkout = checkout_of(workdir)
    if checkout and (namesake := checkout / PACKAGE_DIR.name).is_dir() and not (namesake / "launch/rank.sh").exists():
        raise RequestError(f"{namesake} has the name of this package, so the ranks could not import it. Rename it.")
    _copy_launcher(copy)
    notices = []
    if checkout:
        notices += _copy_checkout(checkout, copy, workdir, _excluded_paths(job, run, workdir))
    elif job.command or job.own_modules:
        notices.append(f"{workdir} is not tracked by git, so your code runs in place: later edits will reach this run.")
    start = workdir.relative_to(checkout) if checkout else workdir
    paths = [str(path) for path in _walk_user_files(copy)]
    files.replace_records(
        copy / SNAPSHOT_FILE, [{"start": str(start), "checkout": checkout and str(checkout), "paths": paths}]
    )
    if run.code.exists():
        _carry_over_output(run.code, copy)
        run.code.rename(run.last_submission().path / "earlier-code")
    copy.rename(run.code)
    record_provenance(run, checkout, _excluded_paths(job, run, workdir))
    return notices


def _walk_user_files(root: Path, subfolder: Path = Path()) -> Iterator[Path]:
    """Yield the relative paths in the snapshot at `root`, parents first, except for the launcher's own files.

    Links are not followed.
    """
    for entry in sorted((root / subfolder).iterdir()):
        path = subfolder / entry.name
        if entry.name != "__pycache__" and str(path) not in (PACKAGE_DIR.name, SNAPSHOT_FILE):
            yield path
            if entry.is_dir() and not entry.is_symlink():
                yield from _walk_user_files(root, path)


def _carry_over_output(old: Path, new: Path) -> None:
    """Move the files that the user's command created in the `old` snapshot, such as checkpoints, to the `new` one."""
    copied = set(files.read_record(old / SNAPSHOT_FILE).get("paths", ()))
    for path in _walk_user_files(old):
        if str(path) not in copied and not any((new / parent).is_symlink() for parent in path.parents[:-1]):
            if (new / path).is_symlink():  # The link leads to an ignored file of the same name in the checkout.
                (new / path).unlink()
            if not (new / path).exists():
                (new / path).parent.mkdir(parents=True, exist_ok=True)
                (old / path).rename(new / path)


def borrow_snapshot(source: RunDirectory, run: RunDirectory) -> None:
    """Give `run` a snapshot with a copy of this launcher, and with links to the user's code in `source`'s snapshot."""
    _copy_launcher(run.code)
    for entry in source.code.iterdir():
        if entry.name != PACKAGE_DIR.name:
            (run.code / entry.name).symlink_to(entry)


def _copy_launcher(copy: Path) -> None:
    """Copy the launcher package into the snapshot folder `copy`."""
    # Modification times and bytecode are kept, so that a thousand ranks do not each compile the package. Permissions
    # are not kept, because an installed package may be read-only.
    for source in PACKAGE_DIR.rglob("*"):
        relative = source.relative_to(PACKAGE_DIR)
        if source.is_file() and relative.parts[0] != "shipped" and source.suffix in (".py", ".pyc", ".sh", ".css"):
            _copy_file(source, copy / PACKAGE_DIR.name / relative, executable=False)


def _copy_file(source: Path, target: Path, executable: bool) -> None:
    """Copy a file with its times but not its permissions. With `executable`, whoever may read the copy may run it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    times = source.stat()
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
    if executable:
        mode = target.stat().st_mode
        target.chmod(mode | (mode & 0o444) >> 2)


def _excluded_paths(job: Job, run: RunDirectory, workdir: Path) -> set[Path]:
    """Return the paths that a snapshot neither copies nor links: the runs, the data and the encryption key."""
    folders = [run.path, Path(job.runs_dir), *([Path(job.checkpoint.key_file)] if job.checkpoint.key_file else [])]
    if job.data.root and Path(job.data.root).is_absolute():
        folders += [Path(job.data.root, split) for split in ("", *job.task_spec.data_folders(job))]
    return {folder.resolve() for folder in folders} - {workdir, *workdir.parents}


def _checkout_files(checkout: Path, excluded: set[Path]) -> Iterator[Path]:
    """Yield the files in `checkout` and its nested checkouts that are neither ignored by git nor `excluded`."""
    prefixes = tuple(f"{folder}/" for folder in excluded)
    for name in git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]:
        path = checkout / name
        if f"{checkout}/{name}/".startswith(prefixes) or (path.is_symlink() and path.resolve() in excluded):
            continue
        if path.is_file():
            yield path
        elif not path.is_symlink() and (path / ".git").exists():
            yield from _checkout_files(path, excluded)


def _copy_checkout(checkout: Path, copy: Path, workdir: Path, excluded: set[Path]) -> list[str]:
    """Copy the checkout's files into the folder `copy`, and return notices for the user.

    Files that git ignores, and files beyond the limits on size and number, are linked instead of copied.
    """
    sizes = {path: path.stat().st_size for path in _checkout_files(checkout, excluded | {checkout / PACKAGE_DIR.name})}
    copied_folders = {workdir, *workdir.parents}
    (copy / workdir.relative_to(checkout)).mkdir(parents=True, exist_ok=True)
    linked, total = [], 0
    # Scripts come first and then the smallest files, so that what exceeds the limits is data rather than code.
    for count, path in enumerate(sorted(sizes, key=lambda path: (path.suffix not in (".py", ".sh"), sizes[path]))):
        if sizes[path] > MAX_FILE_BYTES or total + sizes[path] > MAX_TOTAL_BYTES or count >= MAX_FILES:
            linked.append(path)
            continue
        total += sizes[path]
        _copy_file(path, copy / path.relative_to(checkout), os.access(path, os.X_OK))
        copied_folders.update(path.parents)
    copied_folders -= set(checkout.parents)
    for folder in copied_folders:
        for entry in folder.iterdir():
            link = copy / entry.relative_to(checkout)
            if entry.name not in (".git", "__pycache__") and entry not in excluded and not os.path.lexists(link):
                # A link to a copied folder of the checkout must lead to that folder's copy.
                is_internal = entry.is_symlink() and entry.resolve() in copied_folders
                link.symlink_to(os.path.relpath(entry.resolve(), folder) if is_internal else entry)
    if not linked:
        return []
    return [
        f"{len(linked)} file(s), such as {linked[-1].relative_to(checkout)}, are linked and not copied: a snapshot "
        f"holds {MAX_FILES} files and {MAX_TOTAL_BYTES >> 20} MB, at most {MAX_FILE_BYTES >> 20} MB each."
    ]
