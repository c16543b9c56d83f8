"""The supervisor's main loop: run an attempt, diagnose its end, and then restart, requeue or end the run."""

import signal
import socket
import time
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.allocation import Allocation
from launcher.launch.checks.node_probe import probe_arguments
from launcher.launch.containers.images import describe_image, fetch_in_allocation
from launcher.launch.schedulers import scheduler_for
from launcher.launch.submit import submit_successor
from launcher.launch.supervisor import processes, reaper
from launcher.launch.supervisor.attempt import attempt_commands, free_port
from launcher.launch.supervisor.watch import watch_ranks
from launcher.runs import checkpoints, files
from launcher.runs.directory import EXIT_STOPPED, Attempt, Submission
from launcher.runs.failures.diagnosis import AttemptResult, Diagnosis, Evidence, Interruption, diagnose
from launcher.runs.failures.failure_finder import FailureFinder
from launcher.runs.final_copy import copy_finished
from launcher.runs.snapshot import Snapshot
from launcher.runs.snapshot.guard import SnapshotGuard
from launcher.runs.state import State
from launcher.spec.job import Job

NODE_TIMEOUT_SECONDS = 20  # a node that does not answer within this time counts as lost


class Supervisor:
    """Runs the attempts of one submission inside `allocation`, and records what happens as the run's events.

    SIGUSR2 is the scheduler's warning that the time limit is near. SIGINT, SIGTERM and SIGHUP end the attempt.
    """

    def __init__(self, job: Job, allocation: Allocation, submission: Submission) -> None:
        self.job, self.allocation, self.submission = job, allocation, submission
        self.scheduler = scheduler_for(job)
        self.snapshot = Snapshot.from_run(submission.run)
        self.guard = SnapshotGuard(self.snapshot, job, self._notify)
        self.signals: set[int] = set()  # the signals received so far
        self.attempt: Attempt | None = None

    def run(self) -> None:
        """Start attempts until the run completes, fails, is cancelled or is handed back to the scheduler."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda number, frame: self.signals.add(number))
        self.submission.setup_failure_file.unlink(missing_ok=True)  # an earlier start of this job may have left one
        if self.submission.cancel_file.exists() or self.submission != self.submission.run.last_submission():
            return self._end("cancelled")
        try:
            fetch_in_allocation(self.job, self.allocation, self.snapshot.scripts)
            while self._act_on(self._diagnose(self._run_attempt())):
                pass
        except (RequestError, OSError) as error:  # such as an mpirun that `setup` was to provide
            if not (self.attempt and self.attempt.is_superseded()):
                self._end("cancelled" if self.submission.cancel_file.exists() else "failed", str(error))

    def _record(self, event: str, **details: object) -> None:
        """Record an event through the attempt's fence, so that the write fails once a newer attempt has started.

        After a requeue, this supervisor may still be alive beside the next supervisor.
        """
        (self.attempt.fenced(self.submission) if self.attempt else self.submission).record(event, **details)

    def _notify(self, message: str) -> None:
        """Record a message for the user as a `notice` event."""
        self._record("notice", message=message)

    def _run_attempt(self) -> AttemptResult:
        """Start the ranks, wait for their end, clean up the nodes, and record and return what is known of the end."""
        self.attempt = attempt = self.submission.claim_attempt(after=self.attempt)
        probe = probe_arguments(self.job) if attempt.run.metadata()["purpose"] == "check" else None
        commands = attempt_commands(self.job, self.allocation, attempt, self.snapshot, free_port(), probe)
        resources = self.job.resources
        hosts = self.allocation.hosts if self.allocation.job_id else [socket.gethostname()]
        self._record(
            "attempt_started",
            attempt=attempt.number,
            host=socket.gethostname(),
            hosts=hosts,
            job_id=self.allocation.job_id,
            ranks=resources.ranks,
            gpus=resources.nodes * resources.gpus_per_node,
            image=describe_image(self.job),
        )
        finder = FailureFinder(attempt, [host for host in hosts for _ in range(resources.local_ranks)])
        tag, began, saved_before = uuid.uuid4().hex, time.monotonic(), checkpoints.last_modified_ns(attempt.run)
        with self.guard.around_attempt(), processes.run_commands(commands, attempt.starter_log, tag) as running:
            result = watch_ranks(running, self.job, attempt, self._must_end, lambda: signal.SIGUSR2 in self.signals)
            result = finder.examine_hang(result) if result.hung else result
        lost = self._clean_up_nodes(tag) if result.status not in (0, EXIT_STOPPED) else []
        # The scheduler may notice a failed node first, and then ends the job just as it would for any other reason.
        failed = self.scheduler.failed_nodes(files.last_lines(attempt.starter_log))
        result = replace(
            result,
            step=files.read_record(attempt.progress_file).get("step") if result.step is None else result.step,
            seconds=round(time.monotonic() - began, 3),
            saved=checkpoints.last_modified_ns(attempt.run) > saved_before,
            lost=lost or failed,
            interruption=None if failed and not self.submission.cancel_file.exists() else self._interruption(result),
            terminated=result.terminated or signal.SIGTERM in self.signals,
        )
        result = finder.examine(result)
        self._record("attempt_ended", attempt=attempt.number, **asdict(result))
        return result

    def _must_end(self) -> bool:
        """Return whether the run has been cancelled, or a signal other than the time limit's warning has arrived."""
        return bool(self.signals - {signal.SIGUSR2}) or self.submission.cancel_file.exists()

    def _clean_up_nodes(self, tag: str) -> list[str]:
        """Kill the leftover processes with the attempt's `tag` on every node, and return the nodes that do not answer.

        rank.sh normally kills them, but a starter that gives up kills rank.sh first.
        """
        if not self.allocation.job_id or signal.SIGTERM in self.signals:  # a job that is ending can start nothing
            return []
        command = ["/bin/sh", str(self.snapshot.scripts / "sweep.sh"), f"{reaper.TAG_VARIABLE}={tag}"]
        if (answers := self.scheduler.run_on_nodes(self.allocation.hosts, command, NODE_TIMEOUT_SECONDS)) is None:
            return []
        return [host for host in self.allocation.hosts if host not in answers and host != self.allocation.this_host]

    def _interruption(self, result: AttemptResult) -> Interruption | None:
        """Return what ended the attempt from outside (a cancel, a preemption or the time limit), or None."""
        job_id = self.allocation.job_id
        if self.submission.cancel_file.exists() or self.signals & {signal.SIGINT, signal.SIGHUP}:
            return "cancelled"
        # A scheduler sends the same SIGTERM for a cancel, a preemption and the time limit, so it must be asked which
        # this is. The signal may reach the ranks before it reaches the supervisor.
        answer = self.scheduler.interruption(job_id) if job_id and (result.status or self.signals) else None
        if answer and answer != "unknown":
            return answer
        if signal.SIGTERM in self.signals:
            return "cancelled"
        return "time_limit" if signal.SIGUSR2 in self.signals else None

    def _diagnose(self, result: AttemptResult) -> Diagnosis:
        """Diagnose the latest `result` together with all attempts since the user last submitted or resumed the run."""
        events = self.submission.events_with_predecessors()
        results = [AttemptResult.from_event(event) for event in events if event["event"] == "attempt_ended"]
        job, can_requeue = self.job, self.allocation.job_id is not None
        resumable = job.resumable and self.submission.run.metadata()["purpose"] != "check"
        return diagnose(Evidence(results or [result], not job.command, resumable, job.launch.max_restarts, can_requeue))

    def _act_on(self, diagnosis: Diagnosis) -> bool:
        """Record `diagnosis` and carry out its action. Return whether this supervisor should start another attempt."""
        self._record("diagnosis", **asdict(diagnosis))
        action, job_id = diagnosis.action, self.allocation.job_id
        if action == "exclude" and diagnosis.node and self.submission.owner().is_batch_job:
            if submit_successor(self.submission, diagnosis.node, str(diagnosis)):
                return False  # from here on the successor records the run's events
            self._notify(f"The job would not fit without {diagnosis.node}, so that node is not excluded.")
        elif action == "exclude":
            self._notify(f"Only a job from `submit` can move to other nodes. Give sbatch --exclude={diagnosis.node}.")
        if action == "exclude":
            action = "requeue" if diagnosis.cause == "lost_node" else "restart"
        if action == "restart":
            if diagnosis.cause == "time_limit":  # the warning came without a scheduler that could requeue the run
                self.signals.discard(signal.SIGUSR2)
            self._notify(f"Restarting: {diagnosis}.")
            return True
        if action == "requeue" and job_id:
            self._requeue(job_id, diagnosis)
        elif action == "complete":
            if self.job.copy_to:
                self._notify(copy_finished(self.submission, Path(self.job.copy_to)))
            self.guard.after_completion()
            self._end("completed")
        elif action == "cancel":
            self._end_as_cancelled()
        else:
            self._end("failed", str(diagnosis))
        return False

    def _requeue(self, job_id: str, diagnosis: Diagnosis) -> None:
        """Ask the scheduler to put the job back in its queue, unless the job has been cancelled meanwhile."""
        self._notify(f"Requeueing: {diagnosis}.")
        # The failure is recorded first, because the requeue ends this process. The record counts only if the
        # scheduler does not show the job again.
        self._end("failed", f"{diagnosis}, and it was not requeued", by_scheduler=True)
        if self.scheduler.interruption(job_id) != "cancelled" and not self.submission.cancel_file.exists():
            self.scheduler.requeue(job_id, after_lost_node=diagnosis.cause == "lost_node")

    def _end_as_cancelled(self) -> None:
        """End the run as cancelled, with a reason if its ranks did not manage to save."""
        results = [event for event in self.submission.events() if event["event"] == "attempt_ended"]
        unsaved = self.job.resumable and results[-1]["status"] not in (0, EXIT_STOPPED)
        # A SIGTERM from the scheduler may yet turn out to have been a requeue.
        by_scheduler = self.allocation.job_id is not None and not self.submission.cancel_file.exists()
        by_scheduler = by_scheduler and self.scheduler.interruption(str(self.allocation.job_id)) is not None
        self._end("cancelled", "its ranks were ended before they could save" if unsaved else None, by_scheduler)

    def _end(self, state: State, reason: str | None = None, by_scheduler: bool = False) -> None:
        """Record the run's final state. With `by_scheduler`, `state` counts only if the scheduler forgets the job."""
        self._record("ended", state=state, reason=reason, by_slurm=by_scheduler)
        owner = self.submission.owner()
        if state == "cancelled" and not by_scheduler and owner.is_batch_job:
            self.scheduler.cancel([owner])  # so that the scheduler shows the job as cancelled, and never requeues it
