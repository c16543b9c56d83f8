import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from driving import TESTS, largest_difference, require, submit, weights, write_job
from root_files import as_tar, debian, debian_release
from testbed import give_to_researcher, running_testbed


@pytest.fixture(scope="session")
def shared_cluster():
    with running_testbed(accounting=False) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.start_controller()
    if jobs := shared_cluster.shell("squeue", "--noheader", "--format=%F", user="root").split():
        subprocess.run([*shared_cluster.on("head", "root"), "scancel", *jobs])  # A job may have ended meanwhile.


@pytest.fixture
def cluster_with_sacct():
    with running_testbed(accounting=True) as cluster:
        yield cluster


@dataclass
class TenSteps:
    """A job with batch norm and dropout, and what two local ranks make of it."""

    job: Path
    reference: Path

    def check(self, run, tolerance=1e-5):
        assert len(list((run / "logs").glob("attempt-1.*"))) == 2
        assert largest_difference(weights(run), weights(self.reference)) < tolerance


@pytest.fixture(scope="session")
def ten_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ten-steps")
    train = {"batch_size": 200, "precision": "fp32", "max_steps": 10}
    job = write_job(
        folder / "job.yaml", model={"name": "tiny_models:stateful"}, train=train, workdir=".", runs_dir="runs"
    )
    reference = submit(job, "resources.ranks_per_node=2")
    give_to_researcher(folder)
    return TenSteps(job, reference)


@pytest.fixture(scope="session")
def bare_debian(shared_cluster):
    """Python and Open MPI's library, and none of our packages."""
    open_mpi = "libopenmpi3" if debian_release() == "bookworm" else "libopenmpi40"
    return debian(shared_cluster.folder / "debian", "python3", open_mpi)


@pytest.fixture(scope="session")
def sif(bare_debian):
    require("apptainer")
    file = bare_debian.with_suffix(".sif")
    subprocess.run(["apptainer", "--quiet", "build", "--mksquashfs-args=-comp lz4", file, bare_debian], check=True)
    return file


@pytest.fixture(scope="session")
def engine_image(shared_cluster, bare_debian):
    tar = as_tar(bare_debian)
    for node in ("node1", "node2"):
        shared_cluster.start_engines(node)
        for engine in ("docker", "podman"):
            settings = ["--change", "ENV FROM_IMAGE=image", "--change", "ENV PATH=/usr/bin:/bin"]
            shared_cluster.shell(engine, "import", *settings, tar, "localhost/bare:1", host=node)
    return "localhost/bare:1"


@pytest.fixture
def inside(request):
    """The overrides that put a job in a runtime. With `trainer`, the gigabytes that it needs are mounted."""

    def overrides(runtime, trainer=False):
        image = request.getfixturevalue("engine_image" if runtime in ("docker", "podman") else "sif")
        mounts = ", ".join(f"'{path}:ro'" for path in {sys.prefix, sys.base_prefix, TESTS})
        ours = [f"launch.python={sys.executable}", f"container.mounts=[{mounts}]", f"env.PYTHONPATH={TESTS}"]
        return [f"container.runtime={runtime}", f"container.image={image}", *ours * trainer]

    return overrides
