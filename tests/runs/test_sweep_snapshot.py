"""One snapshot for a whole sweep, in which each run still has its own files."""

import shutil
import subprocess
from pathlib import Path

import pytest
from driving import commit_all, launcher, submit, write_job

from launcher import RequestError, load_job
from launcher.launch.containers.mounts import mounts_for
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.final_copy import copy_finished
from launcher.runs.snapshot import Snapshot, take_sweep_snapshot, use_snapshot_of_sweep, working_copy


@pytest.fixture
def job():
    Path("project/out").mkdir(parents=True)
    Path("project/.gitignore").write_text("out/\n")
    Path("project/train.py").write_text("first")
    Path("project/table.csv").write_text("empty")
    write_job("project/job.yaml", {"command": ["python", "train.py"], "outputs": ["out"]})
    commit_all("project")
    return load_job("project/job.yaml")


def make_runs(jobs, folder="the sweep"):
    folder = Path(folder).absolute()
    folder.mkdir()
    take_sweep_snapshot(jobs, folder)
    runs = [RunDirectory(folder / str(number)) for number in range(len(jobs))]
    for run, job in zip(runs, jobs, strict=True):
        run.claim()
        use_snapshot_of_sweep(folder, run, job)
        run.write_metadata(job, "train")
        Submission(run, 1).path.mkdir()
    return runs


def run_in(run, line):
    """Prepare the run as its batch script does, and return the output of a shell line in its start folder."""
    snapshot = Snapshot.from_run(run)
    script = "\n".join([*snapshot.preparation_lines(), 'cd "$0"', line])
    return subprocess.check_output(["bash", "-ec", script, snapshot.start], text=True)


def test_what_a_run_writes_reaches_no_other_run_even_after_the_sweep_has_moved(job):
    make_runs([job] * 2)
    folder = Path("the sweep").rename("moved").absolute()
    first, second = RunDirectory(folder / "0"), RunDirectory(folder / "1")
    assert first.code.is_symlink()
    run_in(first, "for name in train.py table.csv out/result new; do echo changed >$name; done")
    assert run_in(second, "cat train.py table.csv; ls out; ls new 2>/dev/null || :") == "firstempty"
    assert run_in(first, "cat train.py out/result") == "changed\nchanged\n"
    assert not any(Path("project/out").iterdir())


def test_completed_runs_share_read_only_files_until_they_start_again(job):
    Path("project/out/tracked.py").write_text("result")
    subprocess.run(["git", "-C", "project", "add", "-f", "out"], check=True)
    first, second, queued = make_runs([job] * 3)
    for run in (first, second):
        run_in(run, ":")
        working_copy.share_unchanged_files(run.code, Snapshot.from_run(run).shared, {run.code / "out"})
    source = first.code / "train.py"
    assert source.samefile(second.code / "train.py") and not source.stat().st_mode & 0o222
    assert not source.samefile(queued.code / "train.py")
    for name in ("table.csv", "out/tracked.py"):
        (first.code / name).write_text("later")
    assert run_in(second, "echo changed >train.py; cat table.csv out/tracked.py") == "emptyresult"
    assert source.read_text() == "first" and (second.code / "train.py").stat().st_mode & 0o200


@pytest.mark.parametrize("link_removed", [False, True])
def test_a_preparation_that_was_killed_is_finished(job, link_removed):
    [run] = make_runs([job])
    working_copy.build(run.code.resolve(), working_copy.replacement_for(run.code))
    (run.code if link_removed else working_copy.replacement_for(run.code) / "train.py").unlink()
    assert run_in(run, "cat train.py") == "first"


def test_an_update_changes_only_the_runs_that_take_it_and_keeps_their_files(job):
    started, queued, other = make_runs([job] * 3)
    run_in(started, "printf own >out/result; printf filed >table.csv")
    Path("project/train.py").write_text("second")
    take_sweep_snapshot([job] * 2, started.path.parent)
    [notice], _ = (use_snapshot_of_sweep(run.path.parent, run, job) for run in (started, queued))
    assert "table.csv" in notice
    assert run_in(started, "cat train.py out/result table.csv; echo changed >train.py") == "secondownfiled"
    assert [run_in(run, "cat train.py") for run in (queued, other)] == ["second", "first"]


def test_runs_start_in_their_own_workdirs(job):
    Path("project/sub").mkdir()
    runs = make_runs([job, job.changed(workdir="project/sub")])
    assert [run_in(run, "pwd").strip() for run in runs] == [str(runs[0].code), str(runs[1].code / "sub")]


def test_containers_see_the_shared_snapshot_and_a_final_copy_does_not_need_it(job):
    [run] = make_runs([job])
    run_in(run, ":")
    assert str(Snapshot.from_run(run).shared) in [mount.source for mount in mounts_for(job, run)]
    copy_finished(Submission(run, 1), Path("kept").absolute())
    shutil.rmtree("the sweep/snapshots")
    assert (Snapshot.from_run(RunDirectory.open(Path("kept/0"))).scripts / "rank.sh").is_file()
    with pytest.raises(RequestError, match="--update-code"):
        Snapshot.from_run(run)


def test_a_sweeps_runs_keep_their_own_results_through_an_update(job):
    line = (
        "echo ${params.x} | tee -a out/result table.csv ${run.dir}/result; grep second train.py || [ ${params.x} = 1 ]"
    )
    path = write_job("project/job.yaml", {"command": ["sh", "-c", line], "workdir": "."}, outputs=["out"])
    sweep = submit(path, "--sweep", "params.x=[1,2]", status=1)
    Path("project/train.py").write_text("second")
    launcher("resume", sweep, "--update-code", "--wait")
    names = ("code/out/result", "code/table.csv", "result", "code/train.py")
    assert [(sweep / "0" / name).read_text() for name in names] == ["1\n", "empty1\n", "1\n", "first"]
    assert [(sweep / "1" / name).read_text() for name in names] == ["2\n2\n", "empty2\n2\n", "2\n2\n", "second"]
    assert (sweep / "0/code/train.py").stat().st_nlink == 2


def test_a_sweep_that_writes_through_a_link_says_so_before_and_after(job):
    path = write_job("project/job.yaml", {"command": ["sh", "-c", "echo ${params.x} > out/result"], "workdir": "."})
    said = launcher("submit", path, "--local", "--sweep", "params.x=[1,2]", "--wait").stderr
    assert said.count("out is a link") == said.count("out changed") == 1
