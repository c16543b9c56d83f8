"""However two ranks are started, they reach the same weights."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from driving import eventually, launcher, processes_of, require, require_horovod, script_job, status

OPEN_MPI = ["mpirun.openmpi", "--oversubscribe", "-np", "2"]
MPICH = ["mpirun.mpich", "-np", "2"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--no-python",
]


@pytest.fixture
def mpich_first(tmp_path):
    """The setup line that makes MPICH's mpirun the one on PATH."""
    require("mpirun.mpich")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mpirun").write_text(f'#!/bin/sh\nexec {shutil.which("mpirun.mpich")} "$@"\n')
    (tmp_path / "bin/mpirun").chmod(0o755)
    return f"setup=['export PATH={tmp_path}/bin:$PATH']"


@pytest.mark.parametrize("way", ["launch.via=srun", "launch.via=mpirun"])
def test_submitted_to_two_nodes(way, cluster, ten_steps):
    require("mpirun")
    ten_steps.check(cluster.submit(ten_steps.job, "resources.nodes=2", way, "--wait"))


@pytest.mark.parametrize("way", ["launch.via=srun", "launch.via=mpirun"])
def test_submitted_to_two_nodes_with_horovod(way, cluster, ten_steps):
    require_horovod()
    ten_steps.check(cluster.submit(ten_steps.job, "resources.nodes=2", way, "backend=horovod", "--wait"))


@pytest.mark.parametrize(
    ("starter", "env"),
    [
        (["salloc", "--nodes=2", *OPEN_MPI, "--map-by", "node"], {"MPI4PY_MPIABI": "openmpi"}),
        (["salloc", "--nodes=2", *MPICH], {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": "."}),
        (["srun", "--nodes=2"], {}),
        (TORCHRUN, {}),
    ],
    ids=["Open MPI", "MPICH", "srun", "torchrun"],
)
def test_started_directly(starter, env, cluster, ten_steps):
    require("mpirun.openmpi", "mpirun.mpich")
    # Debian gives MPICH's library another name than the one that mpi4py looks for.
    Path("libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    cluster.launcher("train", ten_steps.job, "--run-dir", "run", inside=starter, env=env)
    ten_steps.check(Path("run"))
    assert status("run")["state"] == "completed"


@pytest.mark.parametrize(("template", "needs"), [("plain", lambda: None), ("mpi-horovod", require_horovod)])
def test_started_from_a_template(template, needs, cluster, ten_steps):
    needs()
    ten_steps.check(cluster.sbatch(template, ten_steps.job, "setup=['touch set-up']"))
    assert (ten_steps.job.parent / "set-up").exists()


@pytest.mark.parametrize("backend", ["ddp", "horovod"])
def test_the_mpirun_of_another_mpi_is_refused(backend, ten_steps):
    require("mpirun.mpich", "mpirun.openmpi")
    require_horovod()
    arguments = ["train", ten_steps.job, f"backend={backend}", "--run-dir", "run"]
    done = launcher(*arguments, before=MPICH, env={"MPI4PY_MPIABI": "openmpi"}, status=None)
    assert done.returncode and "2 ranks were started, but" in done.stderr and not Path("run").exists()


@pytest.mark.parametrize("mpi", ["Open MPI", "MPICH"])
def test_mpirun_gives_each_rank_its_place_and_arguments_and_a_failure_ends_them_all(
    mpi, cluster, mpich_first, tmp_path
):
    source = """
import glob, socket
seen = [socket.gethostname(), os.environ["LOCAL_RANK"], os.environ["TEXT"], *sys.argv[1:]]
json.dump(seen, open("seen" + os.environ["RANK"], "w"))
subprocess.Popen(["sleep", "600"], start_new_session=True)
while os.environ["RANK"] != "3" or len(glob.glob("seen*")) < 4:
    time.sleep(0.5)
time.sleep(0.5)
sys.exit(5)
"""
    words = [":", "--mca", "a b", "'$x"]
    job = script_job(source, resources={"nodes": 2, "ranks_per_node": 2}, env={"TEXT": "a,b 'c' $d"})
    options = [f"command={json.dumps(['python', 'script.py', *words])}", *[mpich_first] * (mpi == "MPICH")]
    told = cluster.launcher("submit", job, "launch.via=mpirun", *options, "--wait", "--run-dir", "run", status=1).stderr
    assert "rank 3 on n2 exited with status 5" in told
    seen = [json.loads(Path(f"seen{rank}").read_text()) for rank in range(4)]
    assert seen == [[node, local, "a,b 'c' $d", *words] for node in ("node1", "node2") for local in "01"]
    eventually(lambda: not processes_of(tmp_path / "run"), 30)
