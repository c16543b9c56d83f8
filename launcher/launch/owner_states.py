"""Looking up the state of the job or process that runs each submission."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from launcher.launch.schedulers import scheduler_named
from launcher.runs import files, records
from launcher.runs.directory import Submission
from launcher.runs.owner import Owner
from launcher.runs.state import SchedulerState

LAST_ANSWER = {"state": ("pending", "failed", "cancelled", "gone", "completed"), "attempts": int}


def scheduler_states(owners: Mapping[Submission, Owner]) -> dict[Submission, SchedulerState]:
    """Return the state of each submission's owner.

    Each scheduler is asked once, and not about the processes that this host can see.
    """
    states: dict[Submission, SchedulerState] = {}
    groups: dict[str, dict[Submission, Owner]] = {}
    for submission, owner in owners.items():
        if original := submission.copied_from(owner):
            states[submission] = SchedulerState("cancelled", f"it is a copy, and its job belongs to {original}")
            continue
        # A process that died while it was submitting may have left a job behind.
        is_local = (alive := owner.is_alive()) or (alive is False and owner.job_id is not None)
        groups.setdefault("local" if is_local else owner.scheduler_name, {})[submission] = owner
    for name, group in groups.items():
        answers = scheduler_named(name).states(list(group.values()))
        for (submission, owner), state in zip(group.items(), answers, strict=True):
            if state.job_id and not owner.job_id:
                with suppress(OSError):  # The run may be another user's.
                    submission.set_owner(Owner(state.job_id, scheduler=name))
            elif state.state == "gone" and owner.waits_for and owner.may_be_submitting():
                state = SchedulerState("pending", f"{owner.host} is submitting it")
            states[submission] = state if name == "local" else _with_memory(submission, state)
    return states


def _with_memory(submission: Submission, answer: SchedulerState) -> SchedulerState:
    """Store an `answer` that the run's files do not imply. If the scheduler is silent, return the stored answer."""
    file = submission.path / "last-answer.json"
    if answer.state == "unknown":
        last = records.read_optional(file, LAST_ANSWER)
        if last.get("attempts") == submission.run.last_attempt().number:
            return replace(answer, state=last["state"])
        return replace(answer, state="failed") if submission.setup_failure_file.exists() else answer
    with suppress(OSError):  # The run may be another user's.
        if answer.state == "running" or (answer.state == "pending" and not submission.log.exists()):
            file.unlink(missing_ok=True)
        elif (
            record := {"state": answer.state, "attempts": submission.run.last_attempt().number}
        ) != records.read_optional(file, LAST_ANSWER):
            files.replace_records(file, [record], durable=False)
    return answer
