"""The command line.

`arguments` declares it, and imports the rest only once a command runs, so `--help` is quick.
"""

from perdure.cli.process.exit_codes import reporting_errors


def main() -> None:
    from perdure.cli.arguments import program

    with reporting_errors():
        program(prog_name="perdure")
