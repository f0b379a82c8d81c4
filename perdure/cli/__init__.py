"""The command line.

`arguments` has each command's options, and the whole of a short command. It imports `commands` and
`terminal` only once a command runs, so `--help` is quick.
"""

from perdure.cli.process.exit_codes import reporting_errors


def main() -> None:
    from perdure.cli.arguments import program

    with reporting_errors():
        program(prog_name="perdure")
