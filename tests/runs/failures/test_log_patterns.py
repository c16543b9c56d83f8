import random

import pytest

from launcher.runs.failures.log_patterns import MAX_SHOWN_LINES, match_log

FRAMES = [
    "Traceback (most recent call last):",
    '  File "train.py", line 9, in <module>',
    "    step()  # No module named",
]
# Error messages in the words of PyTorch, CUDA and NCCL, and the cause that each shows.
ERRORS = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total": "gpu_out_of_memory",
    "RuntimeError: CUDA error: out of memory": "gpu_out_of_memory",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "gpu_out_of_memory",
    "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered\nFor debugging consider passing": "ecc",
    "RuntimeError: CUDA error: unspecified launch failure": "hardware",
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.": "nccl",
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\n"
    "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)": "shared_memory",
    "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error": "network",
    "RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)": "shared_memory",
    "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that dataloader's workers "
    "are out of shared memory.": "shared_memory",
    "OSError: [Errno 122] Disk quota exceeded": "full_disk",
    "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8.00 TiB": "host_out_of_memory",
    "ValueError: Loss is nan, stopping training": "non_finite_loss",
    "KeyError: 'nccl'": "exception",
    "ConnectionResetError: [Errno 104] Connection reset by peer": "exception",
    "RuntimeError: Error(s) in loading state_dict for ResNet:" + "\n\tsize mismatch" * 20: "exception",
    "RuntimeError: CUDA out of memory." + "\nwandb: summary" * 20: "gpu_out_of_memory",
    "mine.Unreadable: shard 7": "exception",
}


@pytest.mark.parametrize(("error", "cause"), ERRORS.items(), ids=range(len(ERRORS)))
def test_an_error_is_known_whatever_surrounds_it(error, cause):
    rng = random.Random(error)
    survived = [*FRAMES, rng.choice(list(ERRORS)), "retrying", "step 5 loss nan"]
    shutdown = [
        "Exception ignored in: <function __del__>",
        *FRAMES,
        "AttributeError: gone",
        "[W1226 leak] Warning: x",
    ]
    shutdown = rng.choice([shutdown, ["terminate called without an active exception", "Aborted (core dumped)"]])
    for _ in range(10):
        prefix = rng.choice(["", "[rank3]: ", "\x1b[31m"])
        fatal = [prefix + line for line in [*FRAMES, *error.split("\n")]]
        match = match_log(survived * rng.randrange(3) + fatal + shutdown * rng.randrange(2))
        assert match.cause == cause and match.line in error
        assert match.line in match.lines[-1] and len(match.lines) <= MAX_SHOWN_LINES


def test_a_docker_daemon_that_has_gone_is_the_containers_fault():
    message = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"
    assert match_log(["", message]).cause == "container"


def test_the_cause_of_a_chained_exception_counts():
    chain = [*FRAMES, "OSError: [Errno 28] No space left on device", "", "During handling of the above exception,", ""]
    assert match_log([*chain, *FRAMES, "RuntimeError: unexpected pos 64 vs 0"]).cause == "full_disk"


def test_an_error_that_the_program_survived_is_not_its_cause():
    assert match_log([*FRAMES, "RuntimeError: CUDA error: out of memory", *["step done"] * 20]).cause is None
    assert match_log([*FRAMES, "KeyError: 1", *["step done"] * 5], status=7).cause is None
    assert match_log(["best loss: inf", "no licence"], status=1).cause is None
    assert match_log([]).cause is None
