"""A pytest plugin that fails a test that hangs, and kills the processes that a failed test leaves running.

pytest-timeout is not enough: a test that leaves `with Popen(...)` by an exception waits for that process for ever, and
runs are detached, so they would train on beside the later tests.
"""

import faulthandler
import os
import signal
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

CLUSTER_TESTS = Path(__file__).with_name("cluster")
# Each limit is for a test's setup, its body and its teardown separately.
TEST_SECONDS = 240
CLUSTER_TEST_SECONDS = 480
VERIFY_TEST_SECONDS = 2 * 3600
# A fixture that several tests share may build an image. Its time does not count against the test that first needs it.
SHARED_FIXTURE_SECONDS = 600
# Python runs no signal handler while it waits in C code. This long after the limit, the whole process exits.
STUCK_IN_C_SECONDS = 60

# Processes inherit this variable, however they detach. A test's value starts with that of its session.
OWNER_VARIABLE = "TEST_PROCESS_OWNER"
OWNER = pytest.StashKey[str]()
SECONDS = pytest.StashKey[float]()
FAILED = pytest.StashKey[bool]()
STDERR = pytest.StashKey[int]()


def kill_processes_of(owner):
    """Kill the processes whose owner is `owner` or starts with it, and their descendants."""
    victims = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(OWNER_VARIABLE, "").startswith(owner):
                victims += [process, *process.children(recursive=True)]
    for victim in victims:
        with suppress(psutil.Error):
            victim.kill()
    if victims:
        kill_processes_of(owner)  # A supervisor may have started a rank since the search.


def new_owner(parent):
    return f"{parent}/{uuid.uuid4().hex[:8]}"


def set_timers(config, seconds):
    """Start the timers, or with 0 stop them. Return the seconds that the previous ones had left."""
    faulthandler.cancel_dump_traceback_later()
    if seconds:
        faulthandler.dump_traceback_later(seconds + STUCK_IN_C_SECONDS, exit=True, file=config.stash[STDERR])
    return signal.setitimer(signal.ITIMER_REAL, seconds)[0]


@contextmanager
def limited(config, owner, seconds):
    """Give `owner` the processes that the block starts, and fail the block after `seconds`. Blocks may be nested."""

    def expire(number, frame):
        __tracebackhide__ = True
        kill_processes_of(owner)
        pytest.fail(f"Still running after the time limit of {seconds:g} s, so its processes were killed.")

    outer_owner, os.environ[OWNER_VARIABLE] = os.environ[OWNER_VARIABLE], owner
    outer_handler = signal.signal(signal.SIGALRM, expire)
    outer_seconds = set_timers(config, seconds)
    try:
        yield
    finally:
        set_timers(config, outer_seconds)
        signal.signal(signal.SIGALRM, outer_handler)
        os.environ[OWNER_VARIABLE] = outer_owner


def pytest_addoption(parser):
    parser.addoption("--time-limit", type=float, metavar="SECONDS", help="Replace each test's time limit. 0 is none.")


def pytest_configure(config):
    config.addinivalue_line("markers", "time_limit(seconds): the test needs longer than the usual time limit")
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())  # During a test, pytest captures the original.
    config.stash[OWNER] = os.environ[OWNER_VARIABLE] = new_owner(os.environ.get(OWNER_VARIABLE, ""))
    config.add_cleanup(lambda: kill_processes_of(config.stash[OWNER]))


def limit_in_seconds(item):
    if (seconds := item.config.getoption("--time-limit")) is not None:
        return seconds
    if marker := item.get_closest_marker("time_limit"):
        return marker.args[0]
    if item.get_closest_marker("verify"):
        return VERIFY_TEST_SECONDS
    return CLUSTER_TEST_SECONDS if CLUSTER_TESTS in item.path.parents else TEST_SECONDS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.stash[OWNER] = new_owner(item.config.stash[OWNER])
    item.config.stash[SECONDS] = limit_in_seconds(item)
    result = yield
    if item.stash.get(FAILED, False):
        kill_processes_of(item.stash[OWNER])
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with limited(item.config, item.stash[OWNER], item.config.stash[SECONDS]):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from pytest_runtest_call(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    return (yield from pytest_runtest_call(item))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.scope == "function":
        return (yield)
    config = request.config
    seconds = config.stash[SECONDS] and max(config.stash[SECONDS], SHARED_FIXTURE_SECONDS)
    # It has an owner of its own, because its daemons must outlive a test that fails.
    with limited(config, new_owner(config.stash[OWNER]), seconds):
        return (yield)


def pytest_exception_interact(node):
    node.stash[FAILED] = True


def pytest_enter_pdb(config):
    set_timers(config, 0)
