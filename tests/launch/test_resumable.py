"""Restarting, stopping and continuing a user's own script that sets `launch.resumable`."""

import os
import signal
from pathlib import Path

from driving import eventually, notices, records, script_job, status, submit

from launcher import Run

RESUMABLE = {"resumable": True, "hang_timeout": "1s"}


def test_failures_are_retried_up_to_the_limit_and_a_checkpoint_starts_the_count_again():
    source = """
if os.environ["LAUNCHER_ATTEMPT"] == "2":
    open(os.environ["LAUNCHER_RUN_DIR"] + "/checkpoints/mine", "w")
sys.exit(1)
"""
    run = submit(script_job(source, launch=RESUMABLE), "launch.max_restarts=2", status=1)
    assert status(run)["attempts"] == 4 and "max_restarts is 2" in status(run)["reason"]
    assert status(submit(script_job(source), status=1))["attempts"] == 1


def test_only_a_script_that_sends_heartbeats_can_be_taken_for_hung():
    source = """
if sys.argv[1:] and os.environ["LAUNCHER_ATTEMPT"] == "1":
    open(os.environ["LAUNCHER_PROGRESS_FILE"], "w")
    time.sleep(600)
time.sleep(4)
"""
    job = script_job(source, launch=RESUMABLE)
    silent, beating = submit(job, wait=False), submit(job, "command=[python, script.py, beat]")
    assert Run(silent).wait().attempts == 1
    assert status(beating)["attempts"] == 2 and "no progress" in notices(beating)


def test_heartbeat_and_should_stop_stop_all_ranks_on_one_step_and_continue_from_it():
    source = """
import torch.distributed as dist, launcher
dist.init_process_group("gloo")
saved = f"saved-{dist.get_rank()}"
if os.path.exists(saved):
    sys.exit(0)
for step in range(10**6):
    time.sleep(0.01)
    launcher.heartbeat(step)
    if launcher.should_stop():
        time.sleep(dist.get_rank())
        open(saved, "w").write(str(step))
        sys.exit(75)
"""
    run = submit(script_job(source, launch={"resumable": True}, resources={"ranks_per_node": 2}), wait=False)
    eventually(lambda: status(run)["step"] > 0)
    os.kill(records(run / "submissions/1/owner.json")[0]["pid"], signal.SIGUSR2)
    final = Run(run).wait()
    assert (final.state, final.attempts) == ("completed", 2)
    assert Path("saved-0").read_text() == Path("saved-1").read_text()


def test_a_script_outlives_term_and_can_still_terminate_its_children():
    source = """
import multiprocessing
os.kill(os.getpid(), 15)
for child in multiprocessing.Process(target=time.sleep, args=[600]), subprocess.Popen(["sleep", "600"]):
    getattr(child, "start", int)()
    time.sleep(0.3)
    child.terminate()
    (getattr(child, "join", None) or child.wait)()
"""
    assert Run(submit(script_job(source, launch={"resumable": True}), wait=False)).wait(30).attempts == 1
