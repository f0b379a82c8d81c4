"""Kill workers and the server at random while agents work, then check every guarantee.

The seed fixes the plans and the dice, but not how the system schedules the processes.
Exits with 1 if a guarantee was broken, and with 2 if time ran out before the last kill.
"""

import argparse
import asyncio
import logging
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import Settings, run

STORES = ("sqlite", "postgres")


def parse():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)

    def option(name, help, **more):
        default = getattr(Settings, name.replace("-", "_"))
        help = f"{help} (default: {default})"
        parser.add_argument(f"--{name}", type=type(default), default=default, help=help, **more)

    option("seed", "of the plans, the users and the faults")
    option("kills", "how many SIGKILLs, of workers and of the server")
    parser.add_argument(
        "--store",
        choices=STORES,
        help="Postgres is also crashed and restarted (default: half the kills and seconds on each)",
    )
    option("execution", "of the agents", choices=["activities", "local", "mixed"])
    option("workers", "how many worker processes")
    option("users", "how many replies are open at once")
    option("seconds", "no fault starts later than this")
    option("interrupts", "the share of replies to interrupt")
    option("freeze-seconds", "the longest that a worker stays frozen")
    parser.add_argument(
        "--long-runs", action="store_true", help="continue as new no sooner than in production"
    )
    parser.add_argument(
        "--without-claim", action="store_true", help="remove the claim, to see the checks fail"
    )
    parser.add_argument("--keep", action="store_true", help="keep the files of a run that passes")
    options = vars(parser.parse_args())
    keep, stores = options.pop("keep"), [store] if (store := options.pop("store")) else STORES
    share = {
        "kills": math.ceil(options["kills"] / len(stores)),
        "seconds": options["seconds"] / len(stores),
    }
    return keep, [Settings(**options | share, store=store) for store in stores]


def main():
    keep, runs = parse()
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="perdure-chaos-"))
    os.environ["TEMPORAL_CONFIG_FILE"] = str(folder / "no-temporal.toml")
    logging.basicConfig(filename=folder / "client.log")
    reports = []
    for settings in runs:
        print(settings, flush=True)
        (own := folder / settings.store).mkdir()
        reports.append(asyncio.run(run(settings, own)))
        print(reports[-1], end="\n\n", flush=True)
    report = sum(reports[1:], reports[0])
    if len(reports) > 1:
        print(f"Together:\n{report}")
    if keep or report.breaches:
        print(f"The ledger and the logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return 1 if report.breaches else 2 if len(report.kills) < sum(one.kills for one in runs) else 0


if __name__ == "__main__":
    sys.exit(main())
