"""The table of commands."""

from collections.abc import Callable

import typer

from launcher.cli import cancel, data, evaluate, export, image, init, resume, run, status, submit, train

COMMANDS: dict[str, Callable[..., None]] = {
    "submit": submit.submit,
    "status": status.status,
    "cancel": cancel.cancel,
    "resume": resume.resume,
    "eval": evaluate.evaluate,
    "export": export.export,
    "init": init.init,
    "run": run.run,
    "train": train.train,
}

app = typer.Typer(
    help="Train from one job file, on this machine or on a Slurm cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(data.app, name="data")
app.add_typer(image.app, name="image")
