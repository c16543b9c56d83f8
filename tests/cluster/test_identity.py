"""A run has one job and a job has one run, whatever happens to job ids, run directories and sbatch's answer."""

import shutil
from pathlib import Path

import pytest
from cluster_jobs import UNTIL_STOPPED, events, final_status, shell_job, wrapped
from driving import eventually, processes_of
from testbed import running_testbed

HOLD = "slurm.options.hold=true"
TIMED_OUT = 'echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1'
UNLESS_A_TEST = 'case "$*" in *--test-only*) exec $REAL "$@" ;; esac'


def queued(cluster):
    return cluster.shell("squeue", "--noheader", "--format=%i").split()


def test_the_job_of_a_removed_run_never_joins_the_next_run_at_that_path(cluster):
    job = shell_job(UNTIL_STOPPED, setup=["echo setup ran"])
    old_job = cluster.status(cluster.submit(job, HOLD, "--run-dir", "run"))["job_id"]
    shutil.rmtree("run")
    run = cluster.submit(job, "--run-dir", "run")
    eventually((run / "ready").exists)
    cluster.shell("scontrol", "release", old_job)
    eventually(lambda: old_job not in queued(cluster))
    assert {"state": "running", "attempts": 1}.items() <= cluster.status(run).items()
    assert (run / "submissions/1/supervisor.log").read_text() == "setup ran\n"


def test_a_copy_has_no_job_but_a_moved_run_keeps_its_own(cluster):
    run = cluster.submit(shell_job("true"), HOLD)
    cluster.shell("cp", "-a", run, "copy")
    assert "it is a copy" in cluster.launcher("cancel", "copy").stdout
    assert cluster.status(run)["state"] == "pending"
    shutil.rmtree("copy")
    run.rename("moved")
    assert "still pending" in cluster.launcher("resume", "moved", status=2).stderr
    cluster.shell("scontrol", "release", cluster.status("moved")["job_id"])
    assert "has been moved" in final_status(cluster, "moved")["reason"] and not run.exists()
    cluster.launcher("resume", "moved", "slurm.options.hold=false", "--wait")


def test_the_ranks_of_a_removed_run_are_ended(cluster):
    run = cluster.submit(shell_job('touch "$LAUNCHER_RUN_DIR/ready"; sleep 600', resources={"nodes": 2}))
    eventually((run / "ready").exists)
    run.rename("elsewhere")
    eventually(lambda: not processes_of(run) and not queued(cluster), 30)
    assert not run.exists()


def test_a_reused_job_id_is_not_taken_for_the_runs_job():
    with running_testbed() as cluster:
        run = cluster.submit(shell_job("true"), HOLD)
        job_id = cluster.status(run)["job_id"]
        cluster.start_controller(lose_state=True)
        while int(cluster.shell("sbatch", "--parsable", "--hold", "--job-name=job", "--wrap=true")) < int(job_id):
            pass
        assert cluster.status(run)["state"] == "cancelled"
        cluster.launcher("cancel", run)
        cluster.launcher("resume", run, "slurm.options.hold=false", "--wait")
        assert job_id in queued(cluster)


@pytest.mark.parametrize("arguments", [[], ["--sweep", "env.A=[1,2]"]])
def test_a_job_that_is_queued_although_sbatch_timed_out_is_adopted(cluster, arguments):
    env = wrapped("sbatch", f'{UNLESS_A_TEST}; $REAL "$@" >/dev/null; {TIMED_OUT}')
    target = cluster.submit(shell_job("true"), HOLD, *arguments, env=env)
    runs = (status := cluster.status(target)).get("runs", [status])
    assert [run["job_id"] for run in runs] == cluster.shell("squeue", "-h", "--array", "--sort=i", "-o%i").split()
    assert "already holds" in cluster.launcher("submit", "job.yaml", "--run-dir", target, status=2).stderr
    cluster.launcher("cancel", target)
    assert not queued(cluster)


def test_a_job_that_sbatch_lost_leaves_no_run(cluster):
    env = wrapped("sbatch", f"{UNLESS_A_TEST}; {TIMED_OUT}")
    told = cluster.launcher("submit", shell_job("true"), "--run-dir", "run", env=env, status=2).stderr
    assert "Slurm does not have the job" in told and not Path("run").exists()


@pytest.mark.parametrize("arguments", [[], ["--sweep", "env.A=[1,2]"]])
def test_the_job_of_a_submit_that_was_killed_is_found(cluster, arguments):
    env = wrapped("sbatch", f'{UNLESS_A_TEST}; $REAL "$@"; kill -KILL $PPID')
    cluster.launcher("submit", shell_job("true"), HOLD, *arguments, "--run-dir", "run", env=env, status=None)
    runs = (status := cluster.status("run")).get("runs", [status])
    assert status["state"] == "pending" and len({run["job_id"] for run in runs} - {None}) == len(runs)
    cluster.shell("scontrol", "release", *queued(cluster)[0].split("_")[:1])
    assert final_status(cluster, "run")["state"] == "completed"


@pytest.mark.parametrize(
    "script",
    [
        '$REAL "$@" >/dev/null; sleep 3; exec $REAL "$@"',  # It queues the script twice.
        'printf "Core hours left:\\n1500\\n"; exec $REAL --parsable "$@"',
        '$REAL "$@" >/dev/null; echo "the accounting hook failed"; exit 1',
    ],
)
def test_whatever_a_wrapper_of_sbatch_does_the_run_has_one_job(cluster, script):
    run = cluster.submit(shell_job("sleep 5"), "--wait", env=wrapped("sbatch", f"{UNLESS_A_TEST}; {script}"))
    [started] = events(run, "attempt_started")
    assert started["job_id"] == cluster.status(run)["job_id"] and len(events(run, "ended")) == 1


@pytest.mark.parametrize("arguments", [[], ["--sweep", "env.A=[1,2]"]])
def test_the_job_of_a_removed_run_leaves_nothing_at_its_path(cluster, arguments):
    run = cluster.submit(shell_job("true"), HOLD, *arguments)
    shutil.rmtree(run)
    cluster.shell("scontrol", "release", queued(cluster)[0].partition("_")[0])
    eventually(lambda: not queued(cluster))
    assert not run.exists()


@pytest.mark.verify
def test_an_earlier_releases_run_never_cancels_another_runs_job(earlier):
    with running_testbed() as cluster:
        first = cluster.submit(shell_job("true"), HOLD, env=earlier)
        cluster.start_controller(lose_state=True)
        second = cluster.submit(shell_job("true"), HOLD, env=earlier)
        assert cluster.status(first)["job_id"] == cluster.status(second)["job_id"]
        cluster.shell("cp", "-a", second, "copy")
        for run in (first, "copy"):
            cluster.launcher("cancel", run)
        assert cluster.status(second)["state"] == "pending"
