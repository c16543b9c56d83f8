"""The table of commands."""

from collections.abc import Callable

import typer

from launcher.cli.commands import (
    cancel,
    check,
    data,
    evaluate,
    export,
    image,
    init,
    logs,
    ls,
    report,
    resume,
    run,
    schema,
    status,
    submit,
    train,
    why,
)

COMMANDS: dict[str, Callable[..., None]] = {
    "check": check.check,
    "submit": submit.submit,
    "ls": ls.ls,
    "status": status.status,
    "logs": logs.logs,
    "why": why.why,
    "cancel": cancel.cancel,
    "resume": resume.resume,
    "report": report.report,
    "eval": evaluate.evaluate,
    "export": export.export,
    "init": init.init,
    "schema": schema.schema,
    "run": run.run,
    "train": train.train,
}

app = typer.Typer(
    help="Train from one job file, on this machine or on a Slurm cluster.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(data.app, name="data")
app.add_typer(image.app, name="image")
