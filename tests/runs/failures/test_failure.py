"""What a failed rank reports reaches the supervisor as a record, through the real rank.sh."""

import os
import random
import subprocess
from pathlib import Path

import pytest
from driving import PROJECT

from launcher.runs.directory import Attempt, RunDirectory
from launcher.runs.failures.diagnosis import AttemptResult, determine_cause
from launcher.runs.failures.failure import Failure, RankExit, parse_rank_exit, write_failure
from launcher.runs.failures.failure_finder import FailureFinder

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'


@pytest.fixture
def attempt():
    attempt = Attempt(RunDirectory(Path("run").absolute()), 1)
    attempt.path.mkdir(parents=True)
    attempt.log(0).parent.mkdir()
    return attempt


def run_rank(attempt, output, status):
    """Run a rank that prints `output` and exits with `status`, and return what the supervisor reads of it."""
    attempt.log(0).unlink(missing_ok=True)
    env = {"LAUNCHER_RUN_DIR": str(attempt.run.path), "LAUNCHER_ATTEMPT": "1", "LAUNCHER_VIA": "local"}
    env |= {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "SLURMD_NODENAME": "node1"}
    program = ["sh", "-c", f'printf %s "$0"; exit {status}', output]
    argv = ["sh", PROJECT / "launcher/launch/rank.sh", *program]
    [line] = subprocess.run(argv, env=os.environ | env, capture_output=True).stderr.split(b"\n")[:-1]
    return parse_rank_exit(line.decode(errors="replace"))


def examine_report(attempt, report):
    return FailureFinder(attempt, ["node1"]).examine(AttemptResult.from_rank_exit(report))


def test_any_last_line_survives_the_report(attempt):
    rng = random.Random(0)
    pieces = ['"', "\\", "\\n", "%s", "\t", "\x1b[31m", "é", "$HOME", '{"rank": 9}', " ", "'", "\\u00"]
    for _ in range(25):
        line = "".join(rng.choices(pieces, k=6))
        assert run_rank(attempt, f"earlier\n{line}\n", 7) == RankExit(0, "node1", 7, line.strip())


@pytest.mark.parametrize("log_is_hidden", [False, True])
@pytest.mark.parametrize(
    ("failure", "log", "status", "cause"),
    [
        (Failure('Any "words" at all.', "non_finite_loss"), "", 3, "non_finite_loss"),
        (Failure("Any words at all.", "host_out_of_memory"), TRACEBACK + "KeyError: 1\n", 1, "host_out_of_memory"),
        (Failure("Any words at all.", "host_out_of_memory"), "", 137, "host_out_of_memory"),
        (Failure("model.name is wrong."), "", 2, "refused"),
        (Failure("Boom: x", "exception", 4), TRACEBACK + "Boom: x\n", 1, "exception"),
        (Failure("RuntimeError: ECC error", "exception", 4), TRACEBACK + "RuntimeError: ECC error\n", 1, "ecc"),
    ],
)
def test_the_cause_comes_from_the_record_and_not_from_its_words(attempt, failure, log, status, cause, log_is_hidden):
    write_failure(attempt, 0, failure)
    report = run_rank(attempt, f"{log}{failure}\n", status)
    if log_is_hidden:  # NFS can hide another node's files for a while.
        attempt.log(0).unlink()
        attempt.failure_file(0).unlink()
    result = examine_report(attempt, report)
    assert determine_cause(result, is_trainer=True) == cause
    assert (result.step, result.last_line) == (failure.step, str(failure))


@pytest.mark.parametrize(
    ("status", "last_line", "cause", "step"),
    [
        (1, "After step 5: ValueError: boom", "exception", 5),
        (3, "fc.weight is not finite at step 7, so that step is not saved.", "non_finite_loss", None),
        (137, "The kernel killed a process for lack of memory.", "host_out_of_memory", None),
        (137, "step 8", "signal", None),
    ],
)
def test_the_sentences_of_a_first_release_snapshot_are_still_read(attempt, status, last_line, cause, step):
    attempt.log(0).write_text(f"{last_line}\n")
    result = examine_report(attempt, parse_rank_exit(f"rank 0 on node1 ended with status {status}: {last_line}"))
    assert (determine_cause(result, is_trainer=True), result.step, result.last_line) == (cause, step, last_line)


@pytest.mark.parametrize("line", ["srun: error: node1: task 0: Killed", '{"rank": 1, "host": "cut off', ""])
def test_the_starters_own_lines_are_no_report(line):
    assert parse_rank_exit(line) is None


def test_a_users_own_output_is_not_taken_for_a_report():
    json_line = '{"rank": 3, "host": "x", "status": 9, "loss": 0.5}'
    for line in (json_line, "After step 100: loss 0.3"):
        assert parse_rank_exit(f"rank 0 on node1 ended with status 1: {line}") == RankExit(0, "node1", 1, line)


@pytest.mark.parametrize("end", ['"last_line": "cut o', '"last_line": ""}srun: error', '"failure": [1]}'])
def test_a_report_that_the_starter_has_mangled_still_names_its_rank(end):
    assert parse_rank_exit(f'{{"rank": 2, "host": "node1", "status": 7, {end}') == RankExit(2, "node1", 7, "")
