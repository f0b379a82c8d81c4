"""The command line.

`commands` declares it, and imports the rest only once a command runs, so `--help` is quick.
"""

from perdure.cli.exits import reporting_errors


def main() -> None:
    from perdure.cli.commands import program

    with reporting_errors():
        program(prog_name="perdure")
