"""The package as users install it. Its dependencies are borrowed from the environment that runs the tests."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from driving import PROJECT, TESTS, commit_all, launcher, metrics, status, write_job
from packaging.requirements import Requirement

LOGIN_REQUIREMENTS = [
    line for line in (PROJECT / "requirements-login.txt").read_text().splitlines() if not line.startswith("#")
]
PIP = [sys.executable, "-m", "pip", "--quiet", "--isolated"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
NO_CHECKOUT = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the project's files."""
    folder = tmp_path_factory.mktemp("source") / "project"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(
        PROJECT, folder, True, lambda at, names: ignored(at, names) | ({"runs"} if at == str(PROJECT) else set())
    )
    commit_all(folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source], check=True)
    return next(source.parent.glob("*.whl"))


def environment_with(package):
    """Make a virtual environment that has only the package. Return its Python and its site-packages."""
    venv.create("env", symlinks=True)
    site = next(Path("env").absolute().glob("lib/python*/site-packages"))
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, package], check=True)
    return Path("env/bin/python").absolute(), site


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_launcher_runs_the_demo_outside_the_checkout(way, source, wheel):
    python, site = environment_with(wheel if way == "wheel" else f"git+{source.as_uri()}")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    launcher("init", ".", python=python, env=NO_CHECKOUT)
    shorter = ["train.epochs=2"] if way == "wheel" else ["--smoke"]
    done = launcher("submit", "jobs/demo.yaml", "--local", "--wait", *shorter, python=python, env=NO_CHECKOUT)
    assert "generated" in done.stderr
    run = Path(done.stdout.strip())
    final, validation = status(run, python=python, env=NO_CHECKOUT), metrics(run, "val")[-1]
    steps = 2 * (2000 // 64) if way == "wheel" else 3
    assert (final["state"], final["step"], validation["step"]) == ("completed", steps, steps)
    if way == "wheel":
        assert validation["top1"] >= 70


def borrow(requirements, site):
    """Link the requirements, and all that they require, from the tests' environment into the folder `site`."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            package = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
            borrow(package.requires or [], site)


def test_the_light_install_submits_and_supervises_without_torch(wheel):
    python, site = environment_with(wheel)
    borrow(LOGIN_REQUIREMENTS, site)
    light = {"python": python, "env": {"PYTHONPATH": str(TESTS)}}
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode == 1
    job = write_job("job.yaml")
    assert "launch.python" in launcher("submit", job, "--local", status=2, **light).stderr
    launcher("submit", job, f"launch.python={sys.executable}", "--local", "--wait", "--run-dir", "run", **light)
    assert status("run", **light)["step"] == 20
    assert "needs torch" in launcher("export", "run", "out.pt2", status=2, **light).stderr


def test_the_light_requirements_are_a_subset_of_the_full_ones():
    assert set(LOGIN_REQUIREMENTS) < set((PROJECT / "containers/requirements.txt").read_text().split())
