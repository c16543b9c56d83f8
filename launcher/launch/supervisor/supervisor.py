"""The supervisor: starts attempts until the diagnosis of one says otherwise."""

import os
import signal
import socket
import time
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.allocation import Allocation
from launcher.launch.checks.node_probe import probe_arguments
from launcher.launch.containers.image_pull import fetch_in_allocation, identity_of_image
from launcher.launch.schedulers import scheduler_named
from launcher.launch.submit import submit_successor
from launcher.launch.supervisor import processes, reaper
from launcher.launch.supervisor.attempt import attempt_commands, free_port
from launcher.launch.supervisor.watch import watch
from launcher.runs import checkpoints, files
from launcher.runs.directory import EXIT_STOPPED, Attempt, Submission
from launcher.runs.failures.diagnosis import AttemptResult, Diagnosis, Evidence, Interruption, diagnose
from launcher.runs.failures.failure_finder import FailureFinder
from launcher.runs.final_copy import copy_finished
from launcher.runs.snapshot import Snapshot
from launcher.runs.state import State
from launcher.spec.job import Job

PROBE_SECONDS = 20


class Supervisor:
    def __init__(self, job: Job, allocation: Allocation, submission: Submission) -> None:
        self.job, self.allocation, self.submission = job, allocation, submission
        self.scheduler = scheduler_named(job.launch.executor)
        self.code = Snapshot.of(submission.run)
        self.signals: set[int] = set()
        self.attempt: Attempt | None = None

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
                signal.signal(number, lambda number, frame: self.signals.add(number))
        self.submission.setup_failure_file.unlink(missing_ok=True)  # an earlier start of this job may have left one
        if self.submission.cancel_file.exists() or self.submission != self.submission.run.last_submission():
            return self._end("cancelled")
        try:
            fetch_in_allocation(self.job, self.allocation, self.code.scripts)
            while self._act(self._diagnose(self._attempt())):
                pass
        except (RequestError, OSError) as error:  # such as an mpirun that `setup` was to provide
            if not (self.attempt and self.attempt.is_superseded()):
                self._end("cancelled" if self.submission.cancel_file.exists() else "failed", str(error))

    def _record(self, event: str, **details: object) -> None:
        """Through the attempt's fence: after a requeue, this supervisor may live on beside the next."""
        (self.attempt.fenced(self.submission) if self.attempt else self.submission).record(event, **details)

    def _attempt(self) -> AttemptResult:
        self.attempt = attempt = self.submission.claim_attempt(after=self.attempt)
        probe = probe_arguments(self.job) if attempt.run.about()["purpose"] == "check" else None
        commands = attempt_commands(self.job, self.allocation, attempt, self.code, free_port(), os.environ, probe)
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
            image=identity_of_image(self.job),
        )
        finder = FailureFinder(attempt, [host for host in hosts for _ in range(resources.local_ranks)])
        tag, began, saved_before = uuid.uuid4().hex, time.monotonic(), checkpoints.last_change(attempt.run)
        with processes.started(commands, attempt.starter_log, tag) as running:
            result = watch(running, self.job, attempt, self._must_end, lambda: signal.SIGUSR2 in self.signals)
            result = finder.of_a_hang(result) if result.hung else result
        lost = self._sweep_nodes(tag) if result.status not in (0, EXIT_STOPPED) else []
        # Slurm may notice first, and then ends the job as it would for any other reason.
        failed = self.scheduler.failed_nodes(files.last_lines(attempt.starter_log))
        result = replace(
            result,
            step=files.read_record(attempt.progress_file).get("step") if result.step is None else result.step,
            seconds=round(time.monotonic() - began, 3),
            saved=checkpoints.last_change(attempt.run) > saved_before,
            lost=lost or failed,
            interruption=None if failed and not self.submission.cancel_file.exists() else self._interruption(result),
            terminated=signal.SIGTERM in self.signals,
        )
        result = finder.examine(result)
        self._record("attempt_ended", attempt=attempt.number, **asdict(result))
        return result

    def _must_end(self) -> bool:
        return bool(self.signals - {signal.SIGUSR2}) or self.submission.cancel_file.exists()

    def _sweep_nodes(self, tag: str) -> list[str]:
        """A starter that gives up kills rank.sh too, before that can sweep up. Returns the nodes that do not answer."""
        if not self.allocation.job_id or signal.SIGTERM in self.signals:  # a job that is ending starts no step
            return []
        sweep = ["/bin/sh", str(self.code.scripts / "sweep.sh"), f"{reaper.TAG}={tag}"]
        if (answers := self.scheduler.run_on_nodes(self.allocation.hosts, sweep, PROBE_SECONDS)) is None:
            return []
        return [host for host in self.allocation.hosts if host not in answers and host != self.allocation.this_host]

    def _interruption(self, result: AttemptResult) -> Interruption | None:
        job_id = self.allocation.job_id
        if self.submission.cancel_file.exists() or self.signals & {signal.SIGINT, signal.SIGHUP}:
            return "cancelled"
        # Slurm sends the same TERM for scancel, preemption and the time limit, and may reach the ranks before us.
        why = self.scheduler.interruption(job_id) if job_id and (result.status or self.signals) else None
        if why and why != "unknown":
            return why
        if signal.SIGTERM in self.signals:
            return "cancelled"
        return "time_limit" if signal.SIGUSR2 in self.signals else None

    def _diagnose(self, result: AttemptResult) -> Diagnosis:
        results = [
            AttemptResult.from_event(e)
            for e in self.submission.events_with_predecessors()
            if e["event"] == "attempt_ended"
        ]
        job, on_slurm = self.job, self.allocation.job_id is not None
        resumable = job.resumable and self.submission.run.about()["purpose"] != "check"
        return diagnose(Evidence(results or [result], not job.command, resumable, job.launch.max_restarts, on_slurm))

    def _act(self, diagnosis: Diagnosis) -> bool:
        """Returns whether to start another attempt here."""
        self._record("diagnosis", **asdict(diagnosis))
        action, job_id = diagnosis.action, self.allocation.job_id
        if action == "exclude" and diagnosis.node and self.submission.owner().is_batch_job:
            if submit_successor(self.submission, diagnosis.node, str(diagnosis)):
                return False  # the events are now the successor's
            self._record("notice", message=f"The job would not fit without {diagnosis.node}, so that is not excluded.")
        elif action == "exclude":
            self._record(
                "notice", message=f"Only a job from `submit` can move. Give sbatch --exclude={diagnosis.node}."
            )
        if action == "exclude":
            action = "requeue" if diagnosis.cause == "lost_node" else "restart"
        if action == "restart":
            if diagnosis.cause == "time_limit":  # a warning with no Slurm behind it
                self.signals.discard(signal.SIGUSR2)
            self._record("notice", message=f"Restarting: {diagnosis}.")
            return True
        if action == "requeue" and job_id:
            self._requeue(job_id, diagnosis)
        elif action == "complete":
            if self.job.copy_to:
                self._record("notice", message=copy_finished(self.submission, Path(self.job.copy_to)))
            self._end("completed")
        elif action == "cancel":
            self._cancelled()
        else:
            self._end("failed", str(diagnosis))
        return False

    def _requeue(self, job_id: str, diagnosis: Diagnosis) -> None:
        self._record("notice", message=f"Requeueing: {diagnosis}.")
        # First, because the requeue ends this process. It stands only if Slurm does not show the job again.
        self._end("failed", f"{diagnosis}, and it was not requeued", by_slurm=True)
        if self.scheduler.interruption(job_id) != "cancelled" and not self.submission.cancel_file.exists():
            self.scheduler.requeue(job_id, after_lost_node=diagnosis.cause == "lost_node")

    def _cancelled(self) -> None:
        results = [event for event in self.submission.events() if event["event"] == "attempt_ended"]
        unsaved = self.job.resumable and results[-1]["status"] not in (0, EXIT_STOPPED)
        # A TERM from Slurm may yet turn out to have been a requeue.
        by_slurm = self.allocation.job_id is not None and not self.submission.cancel_file.exists()
        by_slurm = by_slurm and self.scheduler.interruption(str(self.allocation.job_id)) is not None
        self._end("cancelled", "its ranks were ended before they could save" if unsaved else None, by_slurm)

    def _end(self, state: State, reason: str | None = None, by_slurm: bool = False) -> None:
        self._record("ended", state=state, reason=reason, by_slurm=by_slurm)
        owner = self.submission.owner()
        if state == "cancelled" and not by_slurm and owner.is_batch_job:
            self.scheduler.cancel([owner])  # so that Slurm shows CANCELLED, and never requeues it
