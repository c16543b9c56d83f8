"""What the end of a rank's log says about why it died."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# The first that matches wins: NCCL reports a full /dev/shm as "No space left", and a lack of memory as its own error.
CAUSE_PATTERNS = {
    "shared_memory": r"out of shared memory|insufficient shared memory|unable to (write to|open|mmap).*</torch_"
    r"|unable to allocate shared memory|/dev/shm/.*No space|(creating|extend).*/dev/shm/nccl",
    "full_disk": r"No space left on device|Disk quota exceeded",
    "ecc": r"\bECC error|cudaErrorECCUncorrectable",
    "gpu_out_of_memory": r"(CUDA|HIP)( error:)? out of memory|Cuda failure.*out of memory|CU\w+_STATUS_ALLOC_FAILED",
    "host_out_of_memory": r"Detected \d+ oom.kill|task \d+: Out Of Memory"
    r"|(?<!Of)MemoryError\b|can't allocate memory|Cannot allocate memory|std::bad_alloc",
    "hardware": r"\bXid\b|uncorrectable NVLink error|fallen off the bus|unspecified launch failure|busy or unavailable"
    r"|CUDA (driver initialization failed|unknown error)",
    "missing_module": r"No module named",
    "missing_program": r"\.sh: (line )?\d+: .*not found$",
    "container": r"^FATAL: +(container creation failed|.*could not open image)"
    r"|^(docker: )?(Error response from daemon|.*[Cc]onnect to the Docker daemon)",
    "hang": r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation",
    "network": r"RuntimeError.*Connection (reset|closed)|remote process exited|ncclRemoteError",
    "nccl": r"NCCL (error|communicator was aborted)|nccl(System|Internal|UnhandledCuda)Error|ncclInvalid",
    "non_finite_loss": r"(?i)\bloss\W+(is |became )?(nan|inf|not finite)\b|returned nan values",
}
# Errors of the libraries of collectives that say no more than that a peer has gone.
PEER = r"gloo/transport|Dist(Network|Store)Error|HorovodInternalError|killed by signal: Terminated"
EXCEPTION = r"^[\w.]*(Error|Exception)\b(:|$)"
TRACEBACK = "Traceback (most recent call last)"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause", "Original Traceback")
DECORATION = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|^\[rank\d+\]: ?|[\x00-\x08\x0b-\x1f\x7f]")
NOISE = re.compile(
    r"\s*$|\s*[~^]+$|frame #\d+|Exception raised from|\[W\d* |.*Warning: |\s+warnings\.warn|Aborted|Terminated$"
    r"|wandb: |CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE|Search for `cudaError"
    r"|(Run|See) '(docker|podman) run --help'|Usage: +docker run"
)
SHOWN, WIDTH = 8, 500
# With more lines than this after a traceback, the program caught that exception and went on.
AFTER_A_TRACEBACK, IF_IT_EXITED_AS_FOR_ONE = 4, 12


@dataclass(frozen=True)
class LogMatch:
    cause: str | None
    line: str  # the one that tells
    lines: Sequence[str]  # with what leads up to it
    is_fatal: bool = False  # a traceback or an abort, as opposed to whatever was printed last


def without_noise(lines: Sequence[str]) -> list[str]:
    plain = (DECORATION.sub("", line).rstrip()[:WIDTH] for line in lines)
    return [line for line in plain if not NOISE.match(line)]


def match_log(log: Sequence[str], status: int | None = None) -> LogMatch:
    """Only the last words count: a program may well have survived an error further up."""
    passage, raised = _last_words(without_noise(log), IF_IT_EXITED_AS_FOR_ONE if status == 1 else AFTER_A_TRACEBACK)
    # Not the indented lines of a traceback, which quote source code.
    said = [number for number, line in enumerate(passage) if not (raised and line.startswith("  "))][::-1]

    def sign(cause: str | None, number: int) -> LogMatch:
        return LogMatch(cause, passage[number].strip(), passage[: number + 1][-SHOWN:], raised or len(passage) > 1)

    for cause, pattern in (*CAUSE_PATTERNS.items(), ("network", PEER), ("exception", EXCEPTION)):
        for number in said:
            if re.search(pattern, passage[number]):
                return sign(cause, number)
    if raised and (own := [number for number in said if number and passage[number - 1].startswith("  ")]):
        return sign("exception", own[0])  # a class whose name does not end in Error
    return LogMatch(None, passage[-1].strip() if passage else "", without_noise(log)[-SHOWN:])


def _last_words(lines: list[str], leeway: int) -> tuple[list[str], bool]:
    """The final traceback with those that it is chained to, and True. Or else an abort, or the last line."""
    starts = [number for number, line in enumerate(lines) if TRACEBACK in line]
    # What is raised while the interpreter shuts down follows from the failure.
    while starts and starts[-1] and lines[starts[-1] - 1].startswith("Exception ignored"):
        lines = lines[: starts.pop() - 1]
    if aborted := [number for number, line in enumerate(lines) if "terminate called" in line]:
        before = max(0, aborted[-1] - 3)
        if not (
            starts and starts[-1] < aborted[-1] and any(line.startswith("  ") for line in lines[before : aborted[-1]])
        ):
            return lines[before:], False
        lines = lines[: aborted[-1]]  # a library that could not shut down after that exception
    if not starts or sum(not line[0].isspace() for line in lines[starts[-1] + 1 :]) > leeway:
        return lines[-1:], False
    start = starts.pop()
    while starts and any(line.startswith(CHAINED) for line in lines[start - 1 : start + 1]):
        start = starts.pop()
    return lines[start:], True
