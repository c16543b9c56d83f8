"""A package of the checkout that is installed as editable is imported from the snapshot, and stays installed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from driving import commit_all, launcher, notices, require, submit, write_job

from launcher import Run

PYPROJECT = """
[project]
name = "proj"
version = "1"
description = "A project."
requires-python = ">=3.8"
scripts = {{show = "proj.cli:show"}}
[build-system]
requires = ["{requirement}"]
build-backend = "{backend}"
{more}
"""
# It prints the package's word from this process and from a subprocess, and whether a later module can be imported.
CLI = """
import importlib.util, subprocess, sys
def show():
    from proj.word import WORD
    print(WORD, importlib.util.find_spec("proj.later"), flush=True)
    subprocess.run([sys.executable, "-c", "from proj.word import WORD; print(WORD)"], cwd="/")
"""
SETUPTOOLS, HATCH = ("setuptools", "setuptools.build_meta"), ("hatchling", "hatchling.build")
MAPPED = "[tool.setuptools]\npackages = ['proj']\npackage-dir = {proj = 'lib/other_name'}"
HATCH_EXACT = "[tool.hatch.build.targets.wheel]\npackages = ['src/proj']\ndev-mode-exact = true"


@pytest.fixture(autouse=True)
def _uv(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    require("uv")
    for name, value in {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "1"}.items():
        monkeypatch.setenv(name, value)
    for name in ("VIRTUAL_ENV", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


def make_project(package, backend, more="", folder="project"):
    """Write and commit a project with a virtual environment, and return the folder of its package."""
    package = Path(folder, package).absolute()
    package.mkdir(parents=True)
    for name, text in {"__init__.py": "", "word.py": "WORD = 'before'", "cli.py": CLI}.items():
        (package / name).write_text(text)
    Path(folder, "pyproject.toml").write_text(PYPROJECT.format(requirement=backend[0], backend=backend[1], more=more))
    Path("project/.gitignore").write_text(".venv\nbuild\n*.egg-info\n")
    commit_all("project")
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, "project/.venv"], check=True)
    return package


def install(*flags, folder="project", env=None):
    command = ["uv", "pip", "install", "-q", "--python", "project/.venv", "-e", folder, *flags]
    subprocess.run(command, check=True, env=os.environ | (env or {}))


def install_with_own_setuptools(*flags, folder="project"):
    install(
        "--no-build-isolation", "--offline", *flags, folder=folder, env={"PYTHONPATH": sysconfig.get_path("purelib")}
    )


def assert_imports_from_snapshot(package, removed=False):
    """Submit the project's console script, change the checkout while the run waits, and check what the run imports."""
    go = Path("go").absolute()
    setup = [f"until [ -e {go} ]; do sleep 0.1; done", ". .venv/bin/activate"]
    job = write_job(
        "project/job.yaml", {"command": ["show"], "workdir": ".", "setup": setup}, launch={"resumable": True}
    )
    run = submit(job, wait=False)
    (package / "word.py").write_text("WORD = 'afterwards'")
    (package / "later.py").touch()
    if removed:
        shutil.rmtree(package.parent)
    go.touch()
    assert launcher("logs", run, "--follow").stdout.split() == ["before", "None", "before"]


@pytest.mark.parametrize(
    ("folder", "package", "more", "flags", "removed"),
    [
        pytest.param("project/packages/one", "src/proj", "", [], True, id="nested .pth file"),
        pytest.param("project", "lib/other_name", MAPPED, [], True, id="finder hook"),
        pytest.param("project", "src/proj", "", ["-C", "editable_mode=strict"], False, id="folder of links"),
    ],
)
def test_a_setuptools_project_is_imported_from_the_snapshot(folder, package, more, flags, removed):
    package = make_project(package, SETUPTOOLS, more, folder)
    install_with_own_setuptools(*flags, folder=folder)
    assert_imports_from_snapshot(package, removed)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("backend", "more"),
    [
        (HATCH, ""),
        (HATCH, HATCH_EXACT),
        (("flit_core", "flit_core.buildapi"), ""),
        (("poetry-core", "poetry.core.masonry.api"), ""),
        (("pdm-backend", "pdm.backend"), "[tool.pdm.build]\neditable-backend = 'editables'"),
    ],
)
def test_other_backends_projects_are_imported_from_the_snapshot(backend, more):
    package = make_project("src/proj", backend, more)
    install("editables")  # the import hook of hatch and PDM
    assert_imports_from_snapshot(package)


def test_a_package_that_is_linked_into_the_environment_is_imported_from_the_snapshot():
    package = make_project("src/proj", SETUPTOOLS)
    install_with_own_setuptools()
    [path_file] = Path("project/.venv").rglob("*proj*.pth")
    path_file.unlink()
    path_file.with_name("proj").symlink_to(package)  # as `flit install --symlink` does
    assert_imports_from_snapshot(package)


@pytest.mark.parametrize(
    ("job", "is_repaired"),
    [
        ({"command": ["uv", "run", "show"]}, False),
        ({"command": [".venv/bin/show"], "setup": ["uv sync"]}, True),
        ({"command": ["sh", "-c", "uv pip install -q -e . && .venv/bin/show"]}, True),
    ],
)
def test_uv_leaves_the_environment_pointed_at_the_checkout(job, is_repaired, monkeypatch, tmp_path):
    Path("a folder").mkdir()
    monkeypatch.chdir("a folder")
    monkeypatch.setenv("UV_OFFLINE", "1")
    package = make_project("src/proj", ("uv_build", "uv_build"))  # uv has this backend built in
    subprocess.run(["uv", "sync", "-q"], cwd="project", check=True)
    run = submit(write_job("project/job.yaml", job, workdir="."), "--run-dir", tmp_path / "run")
    assert launcher("logs", run).stdout.split() == ["before", "None", "before"]
    assert ("now points at" in notices(run)) == is_repaired and (is_repaired or not notices(run))
    run.rename("moved")
    (package / "word.py").write_text("WORD = 'afterwards'")
    assert subprocess.check_output(["project/.venv/bin/show"], text=True).split()[0] == "afterwards"
    assert subprocess.run(["grep", "-rIl", run, "project/.venv"]).returncode == 1


@pytest.mark.parametrize(
    ("setup", "line", "reason"),
    [
        (["uv sync", "false"], "true", "false"),
        (["uv sync", "exit 0"], "true", "exit 0"),
        (["uv run show", "exec true"], "true", "exec true"),
        ([], 'uv sync; rm -rf "${run.dir}"; sleep 30', None),
    ],
)
def test_the_environment_points_at_the_checkout_after_an_unclean_end(setup, line, reason, monkeypatch, tmp_path):
    monkeypatch.setenv("UV_OFFLINE", "1")
    make_project("src/proj", ("uv_build", "uv_build"))
    subprocess.run(["uv", "sync", "-q"], cwd="project", check=True)
    job = write_job("project/job.yaml", {"command": ["sh", "-c", line], "setup": setup}, workdir=".")
    run = submit(job, "--run-dir", tmp_path / "run", wait=False)
    deadline = time.monotonic() + 25
    if reason:
        assert Run(run).wait().state == "failed" and reason in launcher("why", run).stdout
    while not reason and run.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    while subprocess.run(["grep", "-rIq", run, "project/.venv"]).returncode != 1:
        assert not reason and time.monotonic() < deadline
        time.sleep(0.1)
