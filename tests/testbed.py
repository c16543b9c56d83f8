"""Starts the Slurm cluster of tools/testbed.sh, and runs commands on its hosts."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from driving import ENV, PROJECT, eventually, launcher, require, status, unavailable


class Cluster:
    """A testbed, used from its head node."""

    def __init__(self, folder):
        self.folder = folder
        self.head = [folder / "on", "head"]

    def on(self, host):
        """Return the prefix that runs a command on the host."""
        return [self.folder / "on", host]

    def shell(self, *argv, host="head", env=None):
        done = subprocess.run(
            [*self.on(host), *map(str, argv)], capture_output=True, text=True, env=os.environ | ENV | (env or {})
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(self, *argv, host, log):
        """Start a daemon, which ends with its host."""
        with (self.folder / log).open("w") as output:
            subprocess.run([*self.on(host), "setsid", "-f", *argv], stdout=output, stderr=output, check=True)

    def cut(self, host):
        """Kill the host at once, as a power cut would."""
        subprocess.run([PROJECT / "tools/testbed.sh", "cut", self.folder, host], check=True)

    def start_engines(self, host):
        """Set up Docker and Podman on the host, with image stores that no other host shares."""
        require("dockerd", "docker", "podman", "runc")
        (state := self.folder / f"{host}-engines").mkdir()
        self.shell("mount", "--bind", "--mkdir", state, "/var/lib/containers", host=host)
        (self.folder / "containers.conf").write_text('[engine]\nruntime = "runc"\n')  # crun needs cgroups v2
        self.shell(
            "mount", "--bind", self.folder / "containers.conf", "/usr/share/containers/containers.conf", host=host
        )
        flags = ["--bridge=none", "--iptables=false", "--insecure-registry=head:5000", f"--data-root={state}/docker"]
        self.start("dockerd", *flags, host=host, log=f"{host}-dockerd.log")
        eventually(lambda: subprocess.run([*self.on(host), "docker", "info"], capture_output=True).returncode == 0)

    def launcher(self, *arguments, inside=(), host="head", **options):
        return launcher(*arguments, before=[*self.on(host), *inside], **options)

    def submit(self, *arguments, **options):
        return Path(self.launcher("submit", *arguments, **options).stdout.strip())

    def status(self, run):
        return status(run, before=self.head)

    def sbatch(self, template, *arguments):
        """Submit a shipped sbatch template unchanged, wait for the job, and return the run directory."""
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        script = PROJECT / f"slurm/{template}.sbatch"
        job = self.shell("sbatch", "--parsable", script, *arguments, "--run-dir", "run", env=env)
        # `sbatch --wait` would be slower, because it soon polls only every 32 s.
        eventually(lambda: not self.shell("squeue", "-h", "-j", job), 600)
        state = self.shell("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")
        assert state == "COMPLETED", Path(f"slurm-{job}.out").read_text()
        return Path("run").absolute()

    def job_state(self, run):
        return self.shell("squeue", "-h", "-t", "all", "-j", self.status(run)["job_id"], "-o", "%T")


@contextmanager
def running_testbed(accounting, nodes=2):
    require("slurmctld", "slurmd", "munged", "ip", *(("slurmdbd", "mariadbd") if accounting else ()))
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        unavailable("the Slurm testbed needs root, to make network namespaces")
    folder, script = Path(tempfile.mkdtemp(prefix="testbed-")), PROJECT / "tools/testbed.sh"
    try:
        subprocess.run([script, "up", folder, str(nodes)], env=os.environ | {"ACCT": str(int(accounting))}, check=True)
        yield Cluster(folder)
    finally:
        subprocess.run([script, "down", folder])
        shutil.rmtree(folder, ignore_errors=True)
