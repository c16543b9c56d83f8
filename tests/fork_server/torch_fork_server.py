"""Imports torch once, and forks the tests' `launcher train` and `launcher export` processes, which saves each 6 s.

The process that the launcher starts stays as a proxy (see torch_fork_client.py). The forked process takes the proxy's
arguments, environment, working directory, sys.path and standard streams. It gets the signals that the proxy can
catch, is killed when the proxy is, and gives the proxy its exit status. The server imports nothing of `launcher`, so
a rank still runs its snapshot's code.

Unlike processes that start from scratch, the forked ones share one seed for `hash`, and are not in their starter's
process group. conftest.py says which tests do without the server.
"""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

from torch_fork_client import FORWARDED_SIGNALS, MAX_REQUEST_BYTES, show_in_proc

PRELOADED_MODULES = (
    *("numpy.random", "torch", "torch._dynamo", "torch.utils.tensorboard", "torchvision", "safetensors.torch"),
    *("cv2", "psutil", "pydantic.fields", "pydantic.type_adapter", "pydantic.types", "simplejpeg", "typer", "yaml"),
)
# Python and the libraries read these variables as they load, so a command with other values cannot be forked.
LOAD_TIME_PREFIXES = ("PYTHON", "OMP_", "MKL_", "OPENBLAS_", "TORCH", "PYTORCH_", "CUDA_", "LD_PRELOAD")
# These may differ all the same. A forked process gets its own sys.path, and always has unbuffered output, as ranks do.
# Importing torch._dynamo, as pytest does when it collects the tests, sets the cache's folder to its default.
IGNORED_VARIABLES = ("PYTHONPATH", "PYTHONUNBUFFERED", "TORCHINDUCTOR_CACHE_DIR", "TORCH_FORK_SERVER")
# MPI identifies a rank by more than a forked process could take over, such as a descriptor that mpirun has opened.
MPI_PREFIXES = ("OMPI_COMM_", "PMI_", "PMIX_")


@contextmanager
def running_server(environ, address=None):
    """Start a server for commands that have this environment, and yield its address."""
    # The padding reserves the space in which a forked process shows its own arguments and environment in /proc.
    padding = " " * MAX_REQUEST_BYTES
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := address or f"{folder}/socket")
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno()), padding],
            env=environ | {"PYTHONPATH": "", "PYTHONUNBUFFERED": "1", "PADDING": padding},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        listener.close()  # If the server dies, clients then fail at once and do not wait for it.
        with server:
            yield address


def load_time_settings(environ):
    names = [name for name in environ if name.startswith(LOAD_TIME_PREFIXES + MPI_PREFIXES)]
    return {name: environ[name] for name in names if name not in IGNORED_VARIABLES}


def serve(listener):
    """Return a request and its descriptors in each forked process. The server itself exits when its input closes."""
    settings = load_time_settings(os.environ)
    # A session that starts no rank does not pay for the imports.
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)
    gc.disable()
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    assert "launcher" not in sys.modules
    gc.freeze()  # A collection in a forked process would otherwise copy every page.
    gc.enable()
    proxies = {}  # The connection to each forked process's proxy, by the forked process's pid.
    while True:
        readable = select.select([listener, sys.stdin, *proxies.values()], [], [], 0.02 if proxies else None)[0]
        for pid, proxy in list(proxies.items()):
            # A proxy sends only its request, so its connection is readable only once the proxy has died.
            if must_kill := proxy in readable or sys.stdin in readable:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if must_kill else os.WNOHANG)
            if ended:
                with proxies.pop(pid), suppress(ConnectionError):
                    proxy.send(b"%d" % os.waitstatus_to_exitcode(status))
        if sys.stdin in readable:
            os._exit(0)
        if listener not in readable:
            continue
        proxy = listener.accept()[0]
        message, descriptors, _, _ = socket.recv_fds(proxy, MAX_REQUEST_BYTES, 3)
        request = marshal.loads(message) if message else None
        if not request or request["executable"] != sys.executable or load_time_settings(request["environ"]) != settings:
            proxy.close()
        elif pid := os.fork():
            proxies[pid] = proxy
            with suppress(ConnectionError):
                proxy.send(b"%d" % pid)
        else:
            for connection in (listener, proxy, *proxies.values()):
                connection.close()
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def run_request(request, descriptors):
    """Make this forked process like one that the request's command has just started, and run that command."""
    os.setsid()
    for number in FORWARDED_SIGNALS:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in request["ignored_signals"] else default)
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["cwd"])
    # The launcher finds a run's processes by /proc/PID/environ, which setting a variable does not change.
    os.environ.clear()
    show_in_proc("environ", [f"{name}={value}" for name, value in request["environ"].items()])
    show_in_proc("cmdline", request["argv"])
    os.environ.update(request["environ"])
    tempfile.tempdir = None
    # With the server's random state, two runs would agree even if the trainer forgot to seed a generator.
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()

    sys.path[:] = request["path"]
    sys.modules.pop("sitecustomize", None)
    # This does not call the server again, because sys.orig_argv is still the server's.
    importlib.import_module("sitecustomize")
    sys.orig_argv, sys.argv = request["argv"], ["-m", *request["argv"][3:]]
    sys.path.insert(0, request["cwd"])
    runpy.run_module("launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    run_request(*serve(socket.socket(fileno=int(sys.argv[1]))))
