"""Runs the command line, in this process or in its own."""

import subprocess
import sys

from typer.testing import CliRunner

from localrl.cli.main import app


def localrl(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def in_new_process(*arguments, prelude=""):
    """`prelude` is Python that runs first."""
    program = f"{prelude}\nfrom localrl.cli.main import app\napp()"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
