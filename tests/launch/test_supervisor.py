"""The supervisor on this machine: what its ranks are given, and that nothing is left running however a run ends."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from driving import ENV, eventually, launcher, processes_of, records, script_job, status, submit, why

TWO_RANKS = {"resources": {"ranks_per_node": 2}}
# The first child stays in the rank's process group without the rank's environment. The second does the opposite.
STRAY_CHILDREN = """
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", os.environ["LAUNCHER_RUN_DIR"]], env={})
subprocess.Popen(["sleep", "600"], start_new_session=True)
open(f"ready-{os.environ['RANK']}", "w")
"""


def both_ranks_are_ready():
    return Path("ready-0").exists() and Path("ready-1").exists()


def test_a_command_gets_torchruns_variables_and_its_own_byte_for_byte():
    text = "a 'b' \"c\" $HOME `id`,\n\\é"
    job = script_job(
        "print(json.dumps(dict(os.environ)))", env={"TEXT": text}, setup=["export FROM_SETUP=$((1+2))"], **TWO_RANKS
    )
    run = submit(job, "--run-dir", 'it\'s a: "run" $HOME', env={"RANK": "7", "WORLD_SIZE": "9"})
    for rank in "01":
        seen = json.loads((run / "logs" / f"attempt-1.rank-{rank}.log").read_text())
        expected = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "LAUNCHER_ATTEMPT": "1",
        }
        assert (expected | {"TEXT": text, "FROM_SETUP": "3", "LAUNCHER_RUN_DIR": str(run)}).items() <= seen.items()
        assert {"MASTER_ADDR", "MASTER_PORT", "LAUNCHER_STOP_FILE"} <= seen.keys()


def test_a_failing_rank_fails_the_run_and_nothing_is_left(tmp_path):
    job = script_job(
        STRAY_CHILDREN + "os.environ['RANK'] == '1' and sys.exit('it broke'); time.sleep(600)", **TWO_RANKS
    )
    stderr = launcher("submit", job, "--local", "--wait", "--run-dir", "run", status=1).stderr
    assert "rank 1 on" in stderr and "exited with status 1" in stderr and "it broke" in stderr
    assert status("run")["state"] == "failed"
    eventually(lambda: not processes_of(tmp_path / "run"), 10)


def test_a_killed_supervisor_takes_its_ranks_with_it():
    run = submit(script_job(STRAY_CHILDREN + "time.sleep(600)", **TWO_RANKS), wait=False)
    eventually(both_ranks_are_ready)
    assert status(run)["state"] == "running"
    os.kill(records(run / "submissions/1/owner.json")[0]["pid"], signal.SIGKILL)
    eventually(lambda: not processes_of(run), 20)
    assert (status(run)["state"], why(run)["cause"]) == ("failed", "unknown")


def test_cancel_creates_the_stop_file_and_then_kills_the_ranks_that_ignore_it():
    source = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while os.environ["RANK"] == "1" or not os.path.exists(os.environ["LAUNCHER_STOP_FILE"]):
    time.sleep(0.05)
open("saved", "w")
"""
    run = submit(script_job(STRAY_CHILDREN + source, **TWO_RANKS), wait=False)
    eventually(both_ranks_are_ready)
    assert "still running" in launcher("resume", run, status=2).stderr
    launcher("cancel", run)
    assert status(run)["state"] == "cancelled" and Path("saved").exists()
    eventually(lambda: not processes_of(run), 10)


def test_cancel_during_setup_ends_the_setup():
    run = submit(script_job("", setup=["touch ready", "sleep 600"]), wait=False)
    eventually(Path("ready").exists)
    launcher("cancel", run)
    assert (status(run)["state"], status(run)["attempts"]) == ("cancelled", 0)


@pytest.mark.parametrize("command", [["submit", "--local", "--wait"], ["run"]])
def test_ctrl_c_stops_a_local_run(command, tmp_path):
    job = script_job(
        STRAY_CHILDREN + "while not os.path.exists(os.environ['LAUNCHER_STOP_FILE']): time.sleep(0.05)",
        **TWO_RANKS,
    )
    argv = [sys.executable, "-m", "launcher", *command, job, "--run-dir", "run"]
    waiting = subprocess.Popen(
        argv, env=os.environ | ENV, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    eventually(both_ranks_are_ready)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(60) == 1
    assert status("run")["state"] == "cancelled"
    eventually(lambda: not processes_of(tmp_path / "run"), 10)


@pytest.mark.parametrize("line", ["no-such-module load cuda", "false && echo activated", "export OUT=${run.dir}/out"])
def test_a_failing_setup_line_is_named(line):
    job = script_job("", setup=["[ -e optional ] && source optional", line, "touch reached"])
    stderr = launcher("submit", job, "launch.executor=local", "--wait", status=1).stderr
    assert re.search(f"setup failed.*: {re.escape(line)}", stderr) and not Path("reached").exists()


def test_run_continues_its_own_job_and_refuses_another():
    job = script_job("print('attempt', os.environ['LAUNCHER_ATTEMPT'])")
    for _ in range(2):
        stderr = launcher("run", job, "--run-dir", "run").stderr
    assert "attempt 2" in stderr
    assert "different job" in launcher("run", job, "command=['true']", "--run-dir", "run", status=2).stderr


@pytest.mark.parametrize("line", ["exec sh", "exit 0", "source leaves.sh"])
def test_a_setup_line_that_ends_the_shell_is_a_failure(line):
    Path("leaves.sh").write_text("exit 0")
    job = script_job("", setup=["true", line, "true"])
    found = why(submit(job, status=1))
    assert (found["state"], found["cause"]) == ("failed", "setup") and found["summary"].endswith(line)
    assert line in launcher("run", job, status=1, before=["sh", "-c", 'exec "$@" </dev/null', "-"]).stderr


def test_a_failing_shell_function_is_named_by_the_users_line():
    job = script_job("", setup=["conda() { local status=3; return $status; }", "conda activate missing"])
    assert why(submit(job, status=1))["summary"] == "setup failed with status 3: conda activate missing"


def test_cancelling_a_copy_leaves_the_original_running_and_a_removed_run_ends_its_ranks(tmp_path):
    run = submit(script_job("open('ready', 'w'); time.sleep(600)"), wait=False)
    eventually(Path("ready").exists)
    subprocess.run(["cp", "-a", run, "copy"], check=True)
    assert f"its job belongs to {run}" in launcher("cancel", "copy").stdout
    assert status(run)["state"] == "running"
    subprocess.run(["rm", "-r", run], check=True)
    eventually(lambda: not processes_of(run), 20)
    assert not run.exists()


def test_setup_keeps_the_shells_own_variables():
    submit(script_job("", setup=["mkdir made && cd $_", "false || test $? = 1", "touch inside"]))
    assert Path("made/inside").exists()


def test_a_command_that_obeys_should_stop_has_not_completed_although_it_exits_with_0():
    source = "import launcher; open('ready', 'w')\nwhile not launcher.should_stop(): time.sleep(0.05)"
    run = submit(script_job(source), wait=False)
    eventually(Path("ready").exists)
    os.kill(records(run / "submissions/1/owner.json")[0]["pid"], signal.SIGUSR2)
    eventually(lambda: status(run)["state"] != "running")
    assert (status(run)["state"], why(run)["cause"]) == ("failed", "time_limit")


def test_setup_with_a_syntax_error_fails_the_run():
    assert "syntax error" in why(submit(script_job("", setup=["if true"]), status=1))["evidence"]
