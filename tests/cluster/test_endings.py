"""`completed` needs evidence, and a resumable job that is stopped in any way is continued."""

import sys
from pathlib import Path

import pytest
from cluster_jobs import UNTIL_STOPPED, events, final_status, resumable_job, shell_job
from driving import eventually, why


def continued(cluster, run):
    status = final_status(cluster, run)
    return (status["state"], status["attempts"], [event["state"] for event in events(run, "ended")])


def test_a_resumable_job_that_exits_with_0_at_the_warning_is_continued_before_its_follower_starts(cluster):
    run = cluster.submit(resumable_job(f"{UNTIL_STOPPED}; exit 0", resources={"time": "1h"}))
    follower = cluster.submit(shell_job("true", "next.yaml"), "--after", run)
    eventually((run / "ready").exists)
    cluster.shell("scancel", "--batch", "--signal=USR2", cluster.status(run)["job_id"])
    assert continued(cluster, run) == ("completed", 2, ["completed"])
    assert final_status(cluster, follower)["state"] == "completed"
    assert events(follower, "attempt_started")[0]["time"] > events(run, "ended")[0]["time"]


def test_a_resumable_job_that_ignores_the_stop_until_it_is_killed_is_continued(cluster):
    run = cluster.submit(resumable_job('touch "$LAUNCHER_RUN_DIR/ready"; sleep 600'))
    eventually((run / "ready").exists)
    cluster.shell("scontrol", "update", f"JobId={cluster.status(run)['job_id']}", "EndTime=now+1")
    assert continued(cluster, run) == ("completed", 2, ["completed"])
    assert events(run, "diagnosis")[0]["cause"] == "time_limit"


def test_a_killed_supervisor_is_requeued(cluster):
    run = cluster.submit(resumable_job("kill -KILL $(cat pid); sleep 600", setup=["echo $$ > pid"]))
    assert continued(cluster, run) == ("completed", 2, ["completed"])
    assert events(run, "attempt_started")[1]["restarts"] == 1


@pytest.mark.parametrize(("line", "named"), [("exec sh", "exec sh"), ("true", "login profile")])
def test_setup_or_a_profile_that_replaces_the_shell_fails_the_job(cluster, line, named):
    Path(".bash_profile").write_text("exec sh" * (line == "true"))
    run = cluster.submit(shell_job("true", setup=[line]), "--wait", status=1, inside=["env", f"HOME={Path.cwd()}"])
    found = why(run, before=cluster.head)
    assert (found["state"], found["cause"]) == ("failed", "setup") and named in found["summary"]
    assert cluster.job_state(run) == "FAILED"


def test_a_follower_does_not_start_because_an_allocation_has_exited_with_0(cluster):
    shell_job("until [ -e go ]; do sleep 0.1; done; exit 1")
    cluster.shell("sbatch", f"--wrap={sys.executable} -m launcher run job.yaml --run-dir first; true")
    eventually(lambda: events("first", "attempt_started"))
    follower = cluster.submit(shell_job("true", "next.yaml"), "--after", "first")
    Path("go").touch()
    assert {"state": "cancelled", "attempts": 0}.items() <= final_status(cluster, follower).items()


@pytest.mark.verify
def test_a_short_default_time_leaves_most_of_it_for_work(cluster):
    work = 'for i in $(seq 50); do [ -e "$LAUNCHER_STOP_FILE" ] && exit 75; sleep 1; done'
    run = cluster.submit(shell_job(work, launch={"resumable": True}, slurm={"partition": "short"}))
    assert continued(cluster, run) == ("completed", 1, ["completed"])
