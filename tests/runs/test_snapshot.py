import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from driving import commit_all, launcher, notices, script_job, submit, write_job

from launcher import Run, load_job
from launcher.runs.creation import create_run
from launcher.runs.snapshot import checkout_copy, last_output_ns

RECORDS = ("code", "code.diff", "provenance.json", "code/.snapshot.json")


def rank_zero_log(run, attempt=1):
    return (run / "logs" / f"attempt-{attempt}.rank-0.log").read_text().strip()


def test_a_run_keeps_its_code_until_it_is_messages_to_update(tmp_path):
    job = script_job("import word; print(word.WORD, open('ignored/input.txt').read())", "project/sub/job.yaml")
    Path("project/sub/ignored").mkdir()
    Path("project/sub/ignored/input.txt").write_text("linked")
    Path("project/.gitignore").write_text("ignored/\n")
    commit_all("project")
    Path("project/word.py").write_text("WORD = 'before'")
    run = submit(job, f"setup=['while [ ! -e {tmp_path}/go ]; do sleep 0.1; done']", wait=False)
    Path("project/word.py").write_text("WORD = 'afterwards'")
    Path("go").touch()

    assert Run(run).wait().state == "completed"
    launcher("resume", run, "--wait")
    launcher("resume", run, "--update-code", "--wait")
    logs = [rank_zero_log(run, attempt) for attempt in (1, 2, 3)]
    assert logs == ["before linked", "before linked", "afterwards linked"]


def test_outside_git_a_command_starts_in_place_and_says_so(tmp_path):
    run = submit(script_job("print(os.getcwd())"))
    assert rank_zero_log(run) == str(tmp_path)
    assert "in place" in notices(run)


def test_runs_data_and_large_files_are_not_copied(photos, monkeypatch):
    monkeypatch.setattr(checkout_copy, "MAX_FILE_BYTES", 1000)
    Path("large.bin").write_bytes(bytes(1001))
    job = load_job(write_job("job.yaml", data={"root": "photos"}))
    commit_all(".")
    create_run(job, Path("elsewhere/earlier"))
    run, messages = create_run(job, None)
    copied = {path.name for path in run.code.iterdir() if not path.is_symlink()}
    assert copied == {"job.yaml", "launcher", ".snapshot.json"}
    assert not (run.code / "photos").exists() and not (run.code / "runs").exists()
    assert (run.code / "large.bin").stat().st_size == 1001 and "large.bin" in messages[0]


def test_links_absolute_paths_and_setup_all_lead_into_the_copy(tmp_path):
    source = "import a, lib.b; print(__file__, a.__file__, os.path.realpath(lib.b.__file__))"
    job = script_job(source, "exp/job.yaml", workdir=".", setup=["export PYTHONPATH=$PWD/src"])
    for module in ("exp/src/a.py", "shelf/b.py"):
        Path(module).parent.mkdir()
        Path(module).touch()
    Path("exp/lib").symlink_to("../shelf")
    commit_all(".")
    run = submit(job, f"command=[python, {tmp_path}/exp/script.py]")
    expected = [str(run / "code" / name) for name in ("exp/script.py", "exp/src/a.py", "shelf/b.py")]
    assert rank_zero_log(run).split() == expected


def test_what_a_command_wrote_survives_an_update_of_its_code():
    job = script_job("os.makedirs('out', exist_ok=True); open('out/n', 'a').write('x'); print(open('out/n').read())")
    commit_all(".")
    run = submit(job)
    for _ in range(2):
        launcher("resume", run, "--update-code", "--wait")
    assert rank_zero_log(run, 3) == "xxx"


def shell_job(line, ignored="", **more):
    """Write and commit a project whose command is a shell line, and return its job file."""
    job = write_job("project/job.yaml", {"command": ["sh", "-c", line], "workdir": "."}, **more)
    Path("project/.gitignore").write_text(ignored)
    commit_all("project")
    return job


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def mode_of(path):
    return path.stat().st_mode & 0o777


def test_an_update_keeps_what_the_run_created_or_changed_and_says_so():
    write({"project/table": "old", "project/word": "old", "project/out/.keep": ""})
    line = "cat ckpt table out/n latest word; for f in ckpt table out/n; do printf own >$f; done; ln -sf ckpt latest"
    run = submit(shell_job(line))
    subprocess.run(["git", "-C", "project", "rm", "-qr", "--cached", "out"], check=True)
    write({"project/.gitignore": "out", "project/word": "new"})
    write({f"project/{name}": "stale" for name in ("ckpt", "table", "out/n", "latest")})
    run = Path(shutil.copytree(run, "copy", symlinks=True, copy_function=shutil.copy))  # every file gets a new time
    for attempt in (2, 3):
        launcher("resume", run, "--update-code", "--wait")
        assert rank_zero_log(run, attempt) == "ownownownownnew"
    assert "keeps its own ckpt, latest, out, table" in notices(run)
    assert Path("project/out/n").read_text() == "stale"


def test_only_what_the_run_wrote_counts_as_its_last_output():
    write({"project/table": "old"})
    run, _ = create_run(load_job(shell_job("true")), None)
    write({run.code / "__pycache__/a.pyc": ""})
    assert last_output_ns(run) == 0
    write({run.code / "table": "new"})
    assert last_output_ns(run) == (run.code / "table").stat().st_mtime_ns


@pytest.fixture
def open_folder(monkeypatch):
    """A working directory that everyone can enter, which pytest's own folders are not."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        monkeypatch.chdir(folder)
        yield Path(folder)
    os.umask(umask)


def test_copies_keep_their_modes_and_records_show_nothing_private(open_folder):
    modes = {"token": 0o600, "tool": 0o750, "fixed": 0o444, "closed/note": 0o644, "closed": 0o700}
    write({"project/token": "", "project/tool": "", "project/fixed": "", "project/closed/note": "", "home/key": ""})
    Path("project/key").symlink_to("../home/key")
    Path("home").chmod(0o700)
    job = load_job(shell_job("true"))
    for name, mode in modes.items():
        Path("project", name).chmod(mode)
    run, _ = create_run(job, None)
    assert {name: mode_of(run.code / name) for name in [*modes, "key"]} == modes | {"key": 0o600}
    assert [mode_of(run.path / name) for name in RECORDS] == [0o755, 0o600, 0o600, 0o600]


@pytest.mark.parametrize("closed", [None, "project", "."])
def test_a_snapshot_is_as_open_as_the_way_to_its_checkout(open_folder, closed):
    job = load_job(shell_job("true"))
    if closed:
        Path(closed).chmod(0o700)
    run, _ = create_run(job, None)
    expected = [0o700, 0o600, 0o600, 0o600] if closed else [0o755, 0o644, 0o644, 0o644]
    assert [mode_of(run.path / name) for name in RECORDS] == expected


@pytest.mark.parametrize("private", [None, "base.yaml"])
def test_a_stored_job_is_as_private_as_its_files(open_folder, private):
    write_job("base.yaml", {"command": ["true"], "env": {"TOKEN": "secret"}})
    write_job("job.yaml", {"extends": "base.yaml"})
    if private:
        Path(private).chmod(0o600)
    run, sweep = submit("job.yaml", "setup=[': secret']"), submit("job.yaml", "--sweep", "env.N=[1]")
    launcher("resume", run, "--wait")
    stored = [run / "job.yaml", run / "submissions/2/job.sh", sweep / "jobs.jsonl", sweep / "0/job.yaml"]
    assert {mode_of(path) for path in stored} == {0o600 if private else 0o644}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file to another group")
def test_a_file_for_one_group_is_not_opened_to_another():
    write({"project/shared": ""})
    job = load_job(shell_job("true"))
    os.chown("project/shared", -1, 4242)
    Path("project/shared").chmod(0o640)
    assert mode_of(create_run(job, None)[0].code / "shared") == 0o600


@pytest.mark.parametrize("in_git", [True, False])
def test_each_run_has_its_own_outputs(in_git):
    write({"project/out/stale": "", "project/exp/input": "read", "project/exp/ckpt/stale": ""})
    line = "ls -A out exp/ckpt new; cat exp/input; touch out/a exp/ckpt/a new/a"
    job = shell_job(line, "out\nexp\n", outputs=["out/", "exp/ckpt", "new"])
    if not in_git:
        shutil.rmtree("project/.git")
    run = submit(job)
    assert rank_zero_log(run).split() == ["exp/ckpt:", "new:", "out:", "read"]
    assert (run / "code/exp/ckpt/a").exists() and not list(Path("project").rglob("a"))
    assert not notices(run) if in_git else "not tracked by git" in notices(run)


@pytest.mark.parametrize("name", ["/scratch/out", "../out", ".", "out*", "job.yaml"])
def test_outputs_must_be_folders_below_the_workdir(name):
    assert "outputs" in launcher("submit", shell_job("true", outputs=[name]), status=2).stderr


def test_writing_through_a_link_is_reported_and_reading_is_not():
    write({f"project/{name}": "" for name in ("a/deep/er/file", "b/file", "c", "d/file", "data/module.py")})
    write({f"project/data/{number}": "" for number in range(600)})
    write({"project/tool": "echo x >a/deep/er/file; rm b/file; echo x >>c; cd data; cat 1; $PYTHON -c 'import module'"})
    env = {"PYTHON": sys.executable, "PYTHONDONTWRITEBYTECODE": ""}
    job = shell_job("sh tool", "/[abcd]\ndata\nexp\n", setup=["sleep 1.1; echo x | cp /dev/stdin d/file"], env=env)
    Path("project/data/__pycache__").mkdir()
    time.sleep(1)  # The start of a process is known only to the second.
    run = submit(job, "--run-dir", "project/exp/run")
    assert sorted(line.split()[0] for line in notices(run).splitlines()) == ["a", "b", "c", "d"]
    assert "outputs: [a]" in notices(run) and Path("project/c").read_text() == "x\n"


def test_a_folder_that_runs_would_share_is_named_before_they_start():
    write({"project/kept/old": "", "project/data/input": "", "project/checkpoints/pretrained": ""})
    job = shell_job("cat data/input checkpoints/pretrained > kept/result", "kept\ndata\ncheckpoints\n")
    [warning] = create_run(load_job(job), None)[1]
    assert warning.startswith("kept is a link") and "outputs: [kept]" in warning


def test_run_dir_is_the_runs_own_even_after_a_move():
    words = ["${run.dir}/a", "${params.out}", "$${run.dir}", "${LAUNCHER_RUN_DIR}"]
    more = {"params": {"out": "${run.dir}/b"}, "env": {"OUT": "${run.dir}/c"}}
    job = write_job("job.yaml", {"command": ["sh", "-c", 'echo "$@" $OUT', "sh", *words]}, **more)
    first = submit(job, env={"LAUNCHER_RUN_DIR": "/an/enclosing/run"})
    moved = first.rename(Path("moved").absolute())
    launcher("resume", moved, "--wait")
    for attempt, run in enumerate([first, moved], 1):
        assert rank_zero_log(moved, attempt) == f"{run}/a {run}/b ${{run.dir}} {run} {run}/c"
    assert "only in command, params and env" in launcher("submit", job, "copy_to=${run.dir}", status=2).stderr


def test_an_update_builds_again_from_a_source_that_was_edited_before_the_last_build():
    write({"project/Makefile": "prog: src.txt\n\tcp src.txt prog\n", "project/src.txt": "old"})
    run = submit(shell_job("cat prog", setup=["make"]))
    write({"project/src.txt": "new"})
    os.utime("project/src.txt", (1, 1))
    launcher("resume", run, "--update-code", "--wait")
    assert rank_zero_log(run, 2) == "new"


def test_the_users_edit_of_a_source_file_wins_over_the_runs():
    write({"project/train.py": "old", "project/table": "old"})
    run = submit(shell_job("cat train.py table; sed -i s/old/own/ train.py table"))
    launcher("resume", run, "--update-code", "--wait")
    write({"project/train.py": "fixed", "project/table": "stale"})
    launcher("resume", run, "--update-code", "--wait")
    assert [rank_zero_log(run, attempt) for attempt in (2, 3)] == ["ownown", "fixedown"]
    assert "Both you and the run have changed train.py" in notices(run)
    assert Path(notices(run).split("its own is in ")[1].splitlines()[0][:-1], "train.py").read_text() == "own"


@pytest.mark.parametrize(("in_git", "flags"), [(True, []), (True, ["--update-code"]), (False, ["--update-code"])])
def test_adding_outputs_does_not_hide_what_the_run_wrote(in_git, flags):
    write({"project/out/steps": ""})
    job = shell_job("printf x >>out/steps; cat out/steps", "out\n")
    if not in_git:
        shutil.rmtree("project/.git")
    run = submit(job)
    said = launcher("resume", run, "outputs=[out]", *flags, status=2).stderr
    assert str(Path("project/out").absolute()) in said
    subprocess.run(said.partition("a copy of the files: ")[2], shell=True, check=True)
    launcher("resume", run, "outputs=[out]", *flags, "--wait")
    assert (rank_zero_log(run, 2), Path("project/out/steps").read_text()) == ("xx", "x")


def test_a_write_to_any_file_of_a_wide_linked_folder_is_reported():
    write({f"project/out/{number}": "" for number in range(1500)})
    assert "out changed" in notices(
        submit(shell_job(f"echo x >>out/{list(Path('project/out').iterdir())[-1].name}", "out\n"))
    )


def test_a_large_tracked_file_among_the_outputs_is_copied(monkeypatch):
    monkeypatch.setattr(checkout_copy, "MAX_FILE_BYTES", 1000)
    write({"project/out/large": "x" * 1001})
    run, messages = create_run(load_job(shell_job("true", outputs=["out"])), None)
    assert (run.code / "out/large").lstat().st_size == 1001 and not messages
