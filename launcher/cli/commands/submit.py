"""`launcher submit`."""

from typing import Annotated

import typer

from launcher.cli.arguments import AfterRuns, AtOnce, JobFile, Local, Overrides, RunDir, Site, Wait
from launcher.cli.output import sweeps
from launcher.cli.output.follow import announce, conclude, follow
from launcher.cli.output.printing import say
from launcher.errors import RequestError
from launcher.launch import control
from launcher.launch import submit as submitting
from launcher.launch.allocation import Machine
from launcher.launch.checks.preflight import job_problems
from launcher.launch.dependencies import Dependencies
from launcher.launch.placement import place
from launcher.launch.sweeps import SweepMember, render_sweep_dry_run, submit_sweep
from launcher.runs.directory import Submission
from launcher.runs.state import ACTIVE
from launcher.spec.parse.grid import grid
from launcher.spec.parse.load import load_job
from launcher.spec.smoke import load_for_smoke, shrunk

SMOKE_SECONDS = 50


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    run_dir: RunDir = None,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and commands; start nothing.")] = False,
    local: Local = False,
    smoke: Annotated[bool, typer.Option("--smoke", help="Rehearse here, briefly, on generated data.")] = False,
    site: Site = None,
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=[a,b]", help="A run for each value.")] = None,
    at_once: AtOnce = None,
    after: AfterRuns = None,
) -> None:
    """Start a job on Slurm, or on this machine, and print its run directory."""
    if at_once and not sweep:
        raise RequestError("--at-once limits the runs of a sweep. Add --sweep, or leave it out.")
    members, machines = [], dict[str, Machine]()
    for settings in grid(sweep or []):
        typed = [*(overrides or []), *map("=".join, settings.items())]
        job = (load_for_smoke if smoke else load_job)(job_file, typed, site=site)
        if (kind := repr((job.resources.gpus_per_node, job.env.get("CUDA_VISIBLE_DEVICES")))) not in machines:
            machines[kind] = Machine.here(job)
        machine = machines[kind]
        members.append(SweepMember(settings, *place(job, machine, local or smoke, assume_installed=dry_run)))
    job, notices, dependencies = members[0].job, members[0].notices, Dependencies.find([] if smoke else after or [])
    if smoke:
        asked, job, sweep = job.train.precision, shrunk(job), None
        notices += [f"Without a GPU, {asked} is too slow to be rehearsed."] * (job.train.precision != asked)
        notices += [f"All {len(members)} runs are valid jobs. The first is rehearsed."] * (len(members) > 1)
    if dry_run:
        whole = sweep and render_sweep_dry_run(members, machine, run_dir, dependencies, at_once)
        print(whole or submitting.render_dry_run(job, machine, run_dir, dependencies))
        problems = job_problems(job, unfinished_runs=dependencies.paths)
        for line in notices + [f"A real submission would stop here: {problem}" for problem in problems]:
            say(line)
    elif sweep:
        sweeps.announce(submit_sweep(members, run_dir, dependencies, at_once), wait)
    elif smoke and job.command:
        _rehearse_command(submitting.submit_new(job, notices, run_dir))
    else:
        announce(submitting.submit_new(job, notices, run_dir, dependencies=dependencies), wait or smoke)


def _rehearse_command(submission: Submission) -> None:
    """A user's program cannot be made smaller, so it passes if it lasts."""
    print(submission.run.path, flush=True)
    status = follow(submission, SMOKE_SECONDS)
    if status.state in ACTIVE:
        control.cancel(submission.run)
        say(f"{status.name}: ran for {SMOKE_SECONDS} s without failing, and was stopped")
    else:
        conclude(submission, status)
