import os
import subprocess
import sys
from pathlib import Path

from driving import ENV, processes_of

SESSION = """
import subprocess, time
from pathlib import Path
import psutil, pytest
from driving import eventually, processes_of, script_job, submit

@pytest.fixture(scope="session")
def daemon():
    time.sleep(1.5)
    return subprocess.Popen(["sh", "-c", "sleep 600; :", Path("daemon").absolute()])

@pytest.mark.time_limit(1)
def test_hangs(request):
    request.getfixturevalue("daemon")
    Path("had its fixture").touch()
    with subprocess.Popen(["sleep", "600"]) as child:
        child.wait()

def test_fails():
    submit(script_job("open('ready', 'w'); time.sleep(600)"), "--run-dir", "run", wait=False)
    eventually(Path("ready").exists)
    assert processes_of(Path("run").absolute())
    raise ZeroDivisionError

def test_follows(daemon):
    assert daemon.poll() is None and not processes_of(Path("run").absolute())
"""


def test_a_hung_test_fails_at_its_limit_and_only_a_shared_fixtures_processes_outlive_a_failure(tmp_path):
    Path("test_session.py").write_text(SESSION)
    argv = [sys.executable, "-m", "pytest", "-p", "time_limits", "-rA", "test_session.py"]
    env = os.environ | ENV | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "COLUMNS": "200"}
    output = subprocess.run(argv, env=env, capture_output=True, text=True).stdout
    assert "::test_hangs - Failed: Still running after the time limit of 1 s" in output
    assert "::test_fails - ZeroDivisionError" in output and "PASSED test_session.py::test_follows" in output
    assert Path("had its fixture").exists() and not processes_of(tmp_path / "daemon")
