"""Damaged state: whatever happens to a stored file, no command prints a traceback or a false state."""

import functools
import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import typer.main
from driving import TESTS, launcher, submit, write_job

from launcher import RequestError, Run
from launcher.__main__ import main

WRONG_VALUES = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "text", [], [1], [[]], {}, {"a": "b"}]
COSTS = dict.fromkeys(("parameters", "flops", "bytes", "latency_ms", "batched_ms", "score"), 5)
# The files that the runs in tests/stored lack.
MORE_FILES = {
    "provenance.json": {"commit": "0" * 40, "branch": "main", "changed": True},
    "compression.json": {"format": 1, "step": 4, "score": "top1", "batch": 8, "before": COSTS, "after": COSTS},
    "attempts/1/rank-0.failure.json": {"message": "It broke", "cause": "exception", "step": 3},
}
FAILURE = {"status": 1, "cause": "exception", "action": "fail", "state": "failed"}
STATES = {"completed": "completed", "failed": "failed", "killed": "failed", "sweep/0": "completed"}


@pytest.fixture
def command(monkeypatch, capfd):
    """A function that runs a command line in this process, and returns its exit status, output and error output."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["launcher", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def runs():
    """A folder with the runs in `STATES`, made from those that the first release stored, and one run to leave whole."""
    shutil.copytree(TESTS / "stored/sweep-format-1", "runs/sweep")
    for name in ("completed", "failed", "killed", "whole"):
        run = Path("runs", name)
        shutil.copytree(TESTS / "stored/run-format-1", run, ignore=shutil.ignore_patterns("checkpoints"))
        (run / "run.json").write_text((run / "run.json").read_text().replace("stored", f"{name}-job"))
        for path, record in MORE_FILES.items():
            (run / path).write_text(json.dumps(record))
        (run / "logs").mkdir()
        (run / "logs/attempt-1.rank-0.log").write_text("Traceback (most recent call last):\n  here\nValueError\n")
        events = list(map(json.loads, (run / "events.jsonl").read_text().splitlines()))
        if name == "failed":
            events = [event | {key: FAILURE[key] for key in event.keys() & FAILURE} for event in events]
        if name == "killed":
            events = events[:-3]
            owner = {"host": os.uname().nodename, "pid": 1, "started": -10.0}
            (run / "submissions/1/owner.json").write_text(json.dumps(owner))
        (run / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return Path("runs").resolve()


def damage(path, rng):
    """Damage the file in a random way."""
    content = path.read_bytes()
    lines = content.splitlines(keepends=True)
    way = rng.choice(["empty", "cut", "binary", "folder", "shape", *["field"] * 6 * (path.suffix != ".yaml")])
    number = rng.choice([-1, rng.randrange(len(lines))])
    if way == "folder":
        path.unlink()
        return path.mkdir()
    if way == "shape":
        lines[number] = rng.choice([json.dumps(rng.choice(WRONG_VALUES)).encode(), b"[" * 5000]) + b"\n"
    elif way == "field":
        record = part = json.loads(lines[number])
        while isinstance(part[key := rng.choice(sorted(part))], dict) and rng.random() < 0.7:
            part = part[key]
        part[key] = rng.choice([value for value in WRONG_VALUES if type(value) is not type(part[key])])
        if rng.random() < 0.3:
            del part[key]
        lines[number] = json.dumps(record).encode() + b"\n"
    else:
        cut = content[: rng.randrange(len(content))]
        lines = [{"empty": b"", "cut": cut, "binary": cut + b"\xff\0" + rng.randbytes(40)}[way]]
    path.write_bytes(b"".join(lines))


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.verify)])
def test_no_damage_gives_a_traceback_or_a_false_state_or_hides_another_run(runs, command, rounds):
    rng = random.Random(rounds)
    targets = [(name, path) for name in STATES for path in sorted((runs / name).rglob("*.*")) if path.suffix != ".log"]
    targets += [target for target in targets if target[1].name == "events.jsonl"] * 3
    for name, path in rng.choices([*targets, *[("sweep/0", runs / "sweep/sweep.json")] * 2], k=rounds):
        content, run = path.read_bytes(), runs / name
        damage(path, rng)
        whole = runs / name.partition("/")[0]
        for arguments in (["status", whole], ["why", whole], ["logs", run], ["report", whole], ["cancel", whole]):
            if arguments[0] == "cancel" and name != "killed" and path.name == "events.jsonl":
                continue  # The stored owner is on another host, so cancel would wait for its answer.
            code, _, error = command(*arguments)
            assert code == 0 or (code == 2 and str(path) in error and "Upgrade" not in error), (arguments, error)
        code, output, error = command("ls", "--json")
        states = {str(Path(entry["path"]).relative_to(runs)): entry["state"] for entry in json.loads(output)["runs"]}
        assert states["whole"] == "completed" and Run("whole-job").path == runs / "whole"
        if name not in states:
            assert str(path) in error
            assert '"completed", "name": "swept"' not in command("status", whole, "--json")[1]
        elif states[name] != STATES[name]:
            assert states[name] != "completed" and path.name == "events.jsonl"
        try:
            Run(run).status(), Run(run).metrics()
        except RequestError as refusal:
            assert str(path) in str(refusal)
        if path.is_dir():
            path.rmdir()
        path.write_bytes(content)


def test_a_run_whose_last_event_is_cut_short_keeps_its_state(runs):
    for name in ("completed", "failed"):
        events = runs / name / "events.jsonl"
        events.write_bytes(events.read_bytes()[:-20])
        shutil.copy(runs / "killed/submissions/1/owner.json", runs / name / "submissions/1")
        assert Run(runs / name).status().state == name
    assert str(events) in Run(runs / "failed").status().reason


def test_a_damaged_run_is_neither_resumed_nor_waited_for_but_the_rest_of_its_sweep_is_resumed(command):
    job = write_job("job.yaml", {"command": ["test", "-e", "mended"], "params": {"x": 0}, "env": {"X": "${params.x}"}})
    sweep = submit(job, "--sweep", "params.x=[1,2]", status=1)
    for name in ("job.yaml", "code/.snapshot.json", "events.jsonl", "submissions/1/owner.json", "run.json"):
        content = (path := sweep / "0" / name).read_bytes()
        path.write_bytes(b"")
        code, _, error = command("resume", sweep / "0")
        assert code == 2 and str(path) in error
        path.write_bytes(content)
    path.write_text('{"format": 1}')
    code, _, error = command("submit", job, "--local", "--after", sweep)
    assert code == 2 and str(path) in error
    Path("mended").touch()
    resumed = launcher("resume", sweep, "--wait", status=1)
    assert str(path) in resumed.stderr and "1 completed, 1 damaged" in resumed.stderr


def test_another_users_private_run_is_named_and_left_out(runs):
    (runs / "failed").chmod(0)
    (runs / "completed/submissions").chmod(0)
    # Root can read anything, unless it gives up that right.
    before = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    listed = json.loads(launcher("ls", "--json", before=before).stdout)
    assert len(listed["runs"]) == 4 and ["Permission denied" in message for message in listed["left_out"]] == [True] * 2
    assert "Ask its owner" in launcher("status", runs / "failed", status=2, before=before).stderr
    for folder in ("failed", "completed/submissions"):
        (runs / folder).chmod(0o700)
