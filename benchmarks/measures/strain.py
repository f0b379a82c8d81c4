"""What one reply with an outsized input or output costs the others in its process."""

from benchmarks.options import Options
from benchmarks.processes import spawn
from benchmarks.report import Section, Target, number
from benchmarks.stage import Stage


async def measure(stage: Stage, options: Options) -> Section:
    # Imported here, since the peers' processes load this module and should not carry Perdure.
    from benchmarks.measures import strain_cases

    findings = {}
    for name in strain_cases.CASES:  # each in a process of its own, whose peak memory is its own
        async with spawn(strain_cases.serve, stage.temporal, stage.home, name) as child:
            findings[name] = await child.run(strain_cases.endure, name, patience=300)
    header = ("One reply has", "It takes, s", "Longest stall, ms", "Another reply, ms", "Peak, MB")
    stall = max(finding.stall_ms for finding in findings.values())
    return Section(
        "Under strain: client and worker in one process",
        [header, *((name, *map(number, finding)) for name, finding in findings.items())],
        "A stall is of the event loop. The other reply is the slowest of those run meanwhile.",
        [Target.judge("longest stall under strain, ms", stall, "≤", 500)],
    )
