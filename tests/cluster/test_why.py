"""Each failure, brought about on rank 1 of two nodes, while rank 0 waits for it in a collective."""

import subprocess
from pathlib import Path

import pytest
from driving import eventually, processes_of, script_job, submit, why
from testbed import give_to_researcher, running_testbed

SCRIPT = """
import launcher, signal, torch, torch.distributed as dist
dist.init_process_group("gloo")
def go_wrong():
    {}
for step in range(1, 4):
    launcher.heartbeat(step)
    if step == 2 and dist.get_rank() == 1:
        go_wrong()
    dist.all_reduce(torch.ones(1))
"""
FAULTS = {
    # Its peer sees the connection close, and is the first to exit.
    "exception": ("import atexit; atexit.register(lambda: (os.closerange(3, 999), time.sleep(9))); 1 / 0", "1 / 0"),
    "missing_module": ("import flash_attention", "flash_attention"),
    "signal": ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
    "hang": ("time.sleep(600)", "go_wrong"),
    "unknown": ("os._exit(7)", "status 7"),
}


def failure(cluster, job, *overrides):
    told = cluster.launcher("submit", job, "resources.nodes=2", *overrides, "--wait", "--run-dir", "run", status=1)
    found = why("run", before=cluster.head)
    assert found["cause"] in told.stderr and found["advice"]
    return found


@pytest.mark.parametrize("cause", FAULTS)
def test_why_names_the_cause_and_the_rank(cause, cluster):
    fault, evidence = FAULTS[cause]
    found = failure(cluster, script_job(SCRIPT.format(fault)), "launch.hang_timeout=3s")
    assert (found["cause"], found["rank"], found["node"]) == (cause, 1, "n2") and evidence in found["evidence"]


def test_a_disk_too_full_for_the_error_itself(cluster):
    (disk := Path("disk").absolute()).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    try:
        job = script_job("open(os.environ['LAUNCHER_RUN_DIR'] + '/big', 'wb').write(bytes(2**25))")
        assert why(submit(job, f"runs_dir={disk}", status=1))["cause"] == "full_disk"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_dev_shm_is_not_taken_for_a_full_disk(cluster):
    cluster.shell("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm", host="node2", user="root")
    try:
        load = "list(torch.utils.data.DataLoader(torch.ones(4, 2**20), num_workers=1))"
        found = failure(cluster, script_job(SCRIPT.format(load)))
    finally:
        cluster.shell("umount", "--lazy", "/dev/shm", host="node2", user="root")
    assert (found["cause"], found["rank"]) == ("shared_memory", 1)


@pytest.fixture
def small_group(tmp_path):
    """A control group of 50 MB, below the one that the tests run in."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, limit = (f"memory{groups['memory']}", "limit_in_bytes") if "memory" in groups else (groups[""], "max")
    group = Path(f"/sys/fs/cgroup/{parent}/{tmp_path.name}")
    if subprocess.run(["sh", "-c", f'mkdir "$0" && echo 50M > "$0/memory.{limit}"', group]).returncode:
        subprocess.run(["rmdir", group])
        pytest.skip("needs a control group whose memory can be limited")
    give_to_researcher(group)
    yield group
    eventually(lambda: subprocess.run(["rmdir", group]).returncode == 0)


def test_the_kernels_kill_for_lack_of_memory_is_told_from_another(cluster, small_group):
    # As Slurm's cgroup plug-in would, for rank.sh and the program.
    join = f'[ $SLURM_PROCID = 0 ] || echo $PPID > {small_group}/cgroup.procs; exec "$@"'
    source = "time.sleep(600) if os.environ['RANK'] == '0' else b'x' * 2**30"
    Path("prolog").write_text(f"#!/bin/sh\n{join}\n")
    Path("prolog").chmod(0o755)
    job = script_job(source, setup=[f"export SLURM_TASK_PROLOG={Path('prolog').absolute()}"])
    found = failure(cluster, job)
    assert (found["cause"], found["rank"], found["node"]) == ("host_out_of_memory", 1, "n2")


def test_a_failing_setup_line_and_a_missing_program(cluster):
    found = failure(cluster, script_job("", modules=["cuda/99"]))
    assert (found["cause"], found["rank"]) == ("setup", None) and "module load cuda/99" in found["evidence"]
    cluster.launcher("resume", "run", "modules=[]", "setup=['true']", "command=[nvcc-99]", "--wait", status=1)
    assert why("run", before=cluster.head)["cause"] == "missing_program"


def started_sleeper(cluster):
    """Submit a job that sleeps, and return its run and its Slurm job id once its ranks have been started."""
    run = cluster.submit(script_job("time.sleep(600)"))
    eventually(lambda: cluster.status(run)["attempts"])
    return run, cluster.status(run)["job_id"]


def outcome(cluster, run):
    eventually(lambda: cluster.status(run)["state"] not in ("pending", "running"))
    return cluster.status(run)["state"], why(run, before=cluster.head)["cause"]


def test_a_time_limit(cluster):
    run, job_id = started_sleeper(cluster)
    cluster.shell("scontrol", "update", f"JobId={job_id}", "EndTime=now+1", user="root")
    assert outcome(cluster, run) == ("failed", "time_limit")


def test_a_job_that_scancel_kills_is_cancelled(cluster):
    run, job_id = started_sleeper(cluster)
    cluster.shell("scancel", "--signal=KILL", job_id)
    assert outcome(cluster, run) == ("cancelled", "cancelled")


def test_a_supervisor_that_is_killed_on_its_node_fails_the_run(cluster):
    run, _ = started_sleeper(cluster)
    [supervisor] = [process for process in processes_of(run) if process.cmdline()[1:4] == ["-m", "launcher", "run"]]
    supervisor.kill()
    assert outcome(cluster, run) == ("failed", "unknown")


def test_a_lost_node():
    with running_testbed(accounting=False) as cluster:
        run = cluster.submit(script_job("print('up'); time.sleep(600)"), "resources.nodes=2")
        eventually(lambda: (log := run / "logs/attempt-1.rank-1.log").exists() and log.read_text())
        cluster.cut("node2")
        eventually(lambda: cluster.status(run)["state"] == "failed")
        found = why(run, before=cluster.head)
        assert (found["cause"], found["rank"], found["node"]) == ("lost_node", 1, "n2")


def test_why_a_job_is_pending(cluster):
    job = script_job("time.sleep(600)", resources={"nodes": 2, "gpus_per_node": 4, "time": "5m"})
    running, waiting = cluster.submit(job), cluster.submit(job)
    held = cluster.submit(job, "slurm.options.hold=true")
    eventually(lambda: "nodes are busy" in why(waiting, before=cluster.head)["evidence"])
    assert f"scontrol release {cluster.status(held)['job_id']}" in why(held, before=cluster.head)["advice"]
    assert why(running, before=cluster.head)["cause"] == "running"
