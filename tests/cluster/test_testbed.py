"""The testbed is as strict as a computing centre, so that the other cluster tests prove something."""

import subprocess

from driving import eventually
from testbed import running_testbed


def refusal(cluster, *argv, user="researcher"):
    done = subprocess.run([*cluster.on("head", user), *argv], capture_output=True, text=True)
    assert done.returncode
    return done.stderr


def held_job(cluster):
    return cluster.shell("sbatch", "--parsable", "--hold", "--partition=short", "--wrap=true")


def test_jobs_belong_to_ordinary_users_on_nodes_whose_names_do_not_resolve(cluster):
    report = "module load cuda/12.4; echo $(id -un) $SLURMD_NODENAME $(hostname) $CUDA_HOME $(getent hosts n1)"
    assert cluster.shell("srun", "--nodelist=n1", "bash", "-lc", report) == "researcher n1 node1 /opt/cuda/12.4"
    job_id = held_job(cluster)
    assert cluster.shell("squeue", "--noheader", f"--jobs={job_id}", "--format=%u %l") == "researcher 2:00"
    assert "permission denied" in refusal(cluster, "scancel", job_id, user="colleague")


def test_the_submit_filter_warns_and_refuses(cluster):
    assert "has no time limit" in cluster.shell("sh", "-c", "sbatch --hold --wrap=true 2>&1")
    assert "30 days at most" in refusal(cluster, "sbatch", "--time=31-0", "--wrap=true")


def test_the_controller_freezes_stops_and_loses_its_state():
    with running_testbed(nodes=1, settings={"MessageTimeout": 1}) as cluster:
        assert held_job(cluster) == "1"
        with cluster.frozen_controller():
            assert "timed out" in refusal(cluster, "squeue")
        cluster.stop_controller()
        assert "DOWN" in cluster.shell("sh", "-c", "scontrol ping || true")
        cluster.start_controller()
        assert held_job(cluster) == "2"
        cluster.start_controller(lose_state=True)
        assert held_job(cluster) == "1"
        cluster.shell("scontrol", "release", "1")
        eventually(lambda: cluster.shell("squeue", "--noheader", "--states=all", "--format=%T") == "COMPLETED")
