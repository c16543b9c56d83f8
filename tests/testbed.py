import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from driving import PROJECT, launcher, require, status, unavailable


class Cluster:
    """A testbed of two nodes, used from its head node."""

    def __init__(self, folder):
        self.folder = folder
        self.head = [folder / "on", "head"]

    def shell(self, *argv):
        return subprocess.run([*self.head, *map(str, argv)], capture_output=True, text=True, check=True).stdout.strip()

    def launcher(self, *arguments, inside=(), **options):
        return launcher(*arguments, before=[*self.head, *inside], **options)

    def submit(self, *arguments, **options):
        return Path(self.launcher("submit", *arguments, **options).stdout.strip())

    def status(self, run):
        return status(run, before=self.head)

    def job_state(self, run):
        return self.shell("squeue", "-h", "-t", "all", "-j", self.status(run)["job_id"], "-o", "%T")


@contextmanager
def running_testbed(accounting):
    require("slurmctld", "slurmd", "munged", "ip", *(("slurmdbd", "mariadbd") if accounting else ()))
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        unavailable("the Slurm testbed needs root, to make network namespaces")
    folder, script = Path(tempfile.mkdtemp(prefix="testbed-")), PROJECT / "tools/testbed.sh"
    try:
        subprocess.run([script, "up", folder], env=os.environ | {"ACCT": str(int(accounting))}, check=True)
        yield Cluster(folder)
    finally:
        subprocess.run([script, "down", folder])
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def shared_cluster():
    with running_testbed(accounting=False) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.shell("scancel", "--user=root")


@pytest.fixture
def cluster_with_sacct():
    with running_testbed(accounting=True) as cluster:
        yield cluster
