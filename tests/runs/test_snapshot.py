from pathlib import Path

from driving import commit_all, launcher, notices, script_job, submit, write_job

from launcher import Run, load_job
from launcher.runs.creation import create_run
from launcher.runs.snapshot import checkout_copy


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
