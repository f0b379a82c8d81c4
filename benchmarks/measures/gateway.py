"""What the gateway adds to the first token, and what streams that stand idle cost it."""

import asyncio
import json
import statistics
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from http.client import HTTPConnection

from benchmarks.contestants.perdure import Perdure
from benchmarks.gateway_process import admin_token, serve
from benchmarks.measures.replies import play, warm_up
from benchmarks.options import Options
from benchmarks.report import Section, Target, number, summary
from benchmarks.script import ANSWER, Cue, expect, now
from benchmarks.stage import Player, Stage

_STREAMS_OF_A_CALLER, _STREAMS_OF_A_REPLY = 100, 10
_SETTLE_SECONDS, _IDLE_SECONDS = 40, 10


async def measure(stage: Stage, options: Options) -> Section:
    async with stage.player(options.soloist, layout=2) as player, serve(player) as (gateway, port):
        await warm_up([player], options)
        caller = _Caller(port, await player.client.run(admin_token, "timed"))
        direct, through = [], []
        for _ in range(3 + options.rounds * options.replies):  # the first three warm it up
            [timing] = await play(player, [Cue()])
            direct.append(timing.first_token - timing.began)
            through.append(caller.first_token(Cue()))
        direct, through = direct[3:], through[3:]

        before = gateway.memory_info().rss / 1e6, gateway.num_fds()
        async with _idle_streams(player, port, options.idle_streams):
            await asyncio.sleep(_SETTLE_SECONDS)
            gateway.cpu_percent()
            await asyncio.sleep(_IDLE_SECONDS)
            cpu, memory = gateway.cpu_percent(), gateway.memory_info().rss / 1e6
            files = gateway.num_fds() - options.idle_streams
    added = statistics.median(through) - statistics.median(direct)
    rows = [
        ("Measure", "Figure"),
        ("First token by the client, ms", summary(direct)),
        ("First token by the gateway, ms", summary(through)),
        ("Gateway's RSS before the streams, MB", number(before[0])),
        ("Gateway's RSS with them, MB", number(memory)),
        ("Its other open files and sockets, before and with them", f"{before[1]}, {files}"),
        ("Its CPU with them, % of a core", f"{cpu:.1f}"),
    ]
    in_full = options.idle_streams >= 1000
    return Section(
        f"The gateway, and {options.idle_streams:,} idle streams: {options.soloist}",
        rows,
        "The caller, the gateway and the worker each have a process. The first token takes two "
        f"requests, in a new session. Each parked reply has {_STREAMS_OF_A_REPLY} of the streams.",
        [
            Target.judge("gateway: added to the first token, ms", added, "<", 10),
            Target.judge("gateway: RSS with idle streams, MB", memory, "<", 300, in_full=in_full),
        ],
        {"direct": direct, "through": through},
    )


class _Caller:
    """The standard library's client, which adds least of its own."""

    def __init__(self, port: int, token: str) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=60)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def first_token(self, cue: Cue) -> float:
        http, began = self._connection, now()
        message = json.dumps({"agent": "bench", "input": str(cue)}).encode()
        http.request("POST", f"/v1/sessions/{cue.id}/messages", message, self._headers)
        (started := http.getresponse()).read()
        expect("The status of a start", started.status, 202)
        http.request("GET", f"{started.headers['location']}/events", headers=self._headers)
        lines = (line for line in http.getresponse() if b"TEXT_BLOCK_DELTA" in line)
        heard = [(now(), json.loads(line.removeprefix(b"data: "))["delta"]) for line in lines]
        expect("The streamed text", "".join(text for _, text in heard), ANSWER)
        return heard[0][0] - began


@asynccontextmanager
async def _idle_streams(player: Player, port: int, count: int) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        readers = []
        for index in range(count):
            if index % _STREAMS_OF_A_CALLER == 0:
                token = await player.client.run(admin_token, f"idle-{index}")
            if index % _STREAMS_OF_A_REPLY == 0:
                path = await player.client.run(_park, Cue(steps=1))
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            writer.write(
                f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
            )
            async with asyncio.timeout(60):
                await reader.readuntil(b"REQUIRE_USER_CONFIRM")
            readers.append(reader)
        yield
        for reader in readers:  # each must still be open, and have had its keep-alives
            expect("A problem in a stream", b"problem" in (rest := await reader.read(2**16)), False)
            expect("A keep-alive in a stream", b": ping" in rest, True)


async def _park(perdure: Perdure, cue: Cue) -> str:
    reply = await perdure.client.start(perdure.asking_agent, str(cue), session=cue.id)
    await reply.wait()
    return f"/v1/sessions/{reply.session}/replies/{reply.id}/events"
