"""A sweep that does not fit in one job array."""

import pytest
from cluster_jobs import shell_job
from testbed import running_testbed


@pytest.mark.parametrize(("limit", "jobs"), [(2, 3), pytest.param(0, 5, marks=pytest.mark.verify)])
def test_a_sweep_is_split_at_the_clusters_largest_array(limit, jobs):
    job = shell_job("echo $A; [ $A != 4 ] || [ $LAUNCHER_ATTEMPT = 2 ]")
    with running_testbed(settings={"MaxArraySize": limit}) as cluster:
        sweep = cluster.submit(job, "--sweep", "env.A=[0,1,2,3,4]", "--run-dir", "100%a", "--wait", status=1)
        runs = cluster.status(sweep)["runs"]
        assert [run["state"] for run in runs] == ["completed"] * 4 + ["failed"]
        assert len({run["job_id"].partition("_")[0] for run in runs}) == jobs
        cluster.launcher("resume", sweep, "--wait")
    for number in range(5):
        assert (sweep / f"{number}/logs/attempt-1.rank-0.log").read_text() == f"{number}\n"
        assert (sweep / f"{number}/submissions/1/supervisor.log").exists()
