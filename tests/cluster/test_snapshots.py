"""A sweep's shared snapshot, as ordinary users of a cluster meet it."""

from pathlib import Path

import pytest
from driving import commit_all, write_job


@pytest.mark.parametrize("runtime", [None, pytest.param("apptainer", marks=pytest.mark.verify)])
def test_a_sweeps_runs_have_their_own_outputs_and_keep_a_private_file_private(runtime, cluster, inside):
    line = "test -s token && echo ${params.x} >out/result && echo ${params.x} >${run.dir}/result"
    job = write_job("project/job.yaml", {"command": ["sh", "-c", line], "workdir": ".", "outputs": ["out"]})
    Path("project/out").mkdir()
    Path("project/.gitignore").write_text("out\n")
    Path("project/token").touch(0o600)
    commit_all("project")
    Path("project/token").write_text("s3cret")
    sweep = cluster.submit(job, *(inside(runtime) if runtime else ()), "--sweep", "params.x=[1,2]", "--wait")
    for name in ("code/out/result", "result"):
        assert [(sweep / run / name).read_text() for run in "01"] == ["1\n", "2\n"]
    search = ["sh", "-c", 'grep -Rls s3cret "$0"; cat "$0/1/result"', sweep]
    assert "code.diff" in cluster.shell(*search)
    assert cluster.shell(*search, user="colleague") == "2"
