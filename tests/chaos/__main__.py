"""Kill workers and the server at random while agents work, then check every guarantee.

The seed fixes the plans and the dice, but not how the system schedules the processes.
Exits with 1 if a guarantee was broken, and with 2 if time ran out before the last kill.
"""

import argparse
import asyncio
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import Settings, run


def parse():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)

    def option(name, help, **more):
        default = getattr(Settings, name.replace("-", "_"))
        help = f"{help} (default: {default})"
        parser.add_argument(f"--{name}", type=type(default), default=default, help=help, **more)

    option("seed", "of the plans, the users and the faults")
    option("kills", "how many SIGKILLs, of workers and of the server")
    option("store", "Postgres is also crashed and restarted", choices=["sqlite", "postgres"])
    option("execution", "of the agents", choices=["activities", "local", "mixed"])
    option("workers", "how many worker processes")
    option("users", "how many replies are open at once")
    option("seconds", "no fault starts later than this")
    option("interrupts", "the share of replies to interrupt")
    option("heartbeat-timeout", "of the workers, in seconds")
    parser.add_argument(
        "--without-claim", action="store_true", help="remove the claim, to see the checks fail"
    )
    parser.add_argument("--keep", action="store_true", help="keep the files of a run that passes")
    options = vars(parser.parse_args())
    return options.pop("keep"), Settings(**options)


def main():
    keep, settings = parse()
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="perdure-chaos-"))
    os.environ["TEMPORAL_CONFIG_FILE"] = str(folder / "no-temporal.toml")
    logging.basicConfig(filename=folder / "client.log")
    print(settings, flush=True)
    print(report := asyncio.run(run(settings, folder)))
    if keep or report.breaches:
        print(f"The ledger and the logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return 1 if report.breaches else 2 if len(report.kills) < settings.kills else 0


if __name__ == "__main__":
    sys.exit(main())
