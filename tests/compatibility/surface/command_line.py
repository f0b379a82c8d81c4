"""Lists the command line: its commands from typer's tree, and its exit codes by running it."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import typer

from tests.compatibility.surface import app
from tests.compatibility.surface.hints import literals
from tests.compatibility.surface.listing import REQUIRED, choices, default

_APP = f"{app.__name__}:AGENTS"


def describe():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        _perdure()
    yield from _command("command perdure", typer.main.get_command(called.call_args.args[0]))
    for situation, code in _exit_codes():
        yield f"exit code when {situation}", [f"value={code}"]


def _command(name, command):
    yield name, []
    for flag in command.context_settings.get("help_option_names", ()):
        yield f"{name} {flag}", ["flag"]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        traits = [REQUIRED] if parameter.required else default(parameter.default)
        traits += choices(literals(parameter.type_descriptor.annotation))
        if parameter in arguments:  # Users give an argument's position, and never its name.
            yield f"{name} ARGUMENT_{arguments.index(parameter) + 1}", traits
        else:
            for flag in parameter.opts + parameter.secondary_opts:
                yield f"{name} {flag}", ["flag" if parameter.is_flag else "option", *traits]
    for key, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {key}", subcommand)


def _exit_codes():
    def run(agent):
        return _perdure("run", _APP, "Go.", "-a", agent, "-s", agent)

    yield "a reply completes", run("answers")
    yield "a reply fails", run("fails")
    yield "an argument is wrong", _perdure("sessions", "--limit", "none")
    yield "a setting is wrong", _perdure("sessions", PERDURE_STORE="unknown://")
    yield "a call waits", run("asks")
    yield "the session is busy", run("asks")
    yield "there is no such session", _perdure("show", "absent")
    yield "there is no server", _perdure("worker", _APP, TEMPORAL_ADDRESS="127.0.0.1:9")
    yield "a reply ends with no answer", run("runs_out")
    yield "Ctrl-C is pressed", run("is_stopped")
    yield "the pipe is closed", _into_closed_pipe("sessions", "--json")


def _into_closed_pipe(*arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        return subprocess.run([sys.executable, "-m", "perdure", *arguments], stdout=pipe).returncode


def _perdure(*arguments, **variables):
    """Run `python -m perdure` in this process, which is quicker, and return its exit code."""
    with (
        mock.patch.object(sys, "argv", ["perdure", *arguments]),
        mock.patch.dict(os.environ, variables),
    ):
        try:
            runpy.run_module("perdure", run_name="__main__")
        except SystemExit as exit:
            return int(exit.code or 0)
    return 0
