"""`replay`, `replays`, `cancel-replay` and `export`."""

import asyncio
import inspect
import json
import math
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from perdure.cli.commands.lists import fetch, show_rows, such
from perdure.cli.process.app_loading import App
from perdure.cli.process.clients import reading
from perdure.cli.process.exit_codes import Exit
from perdure.cli.process.signals import catching
from perdure.cli.terminal.batch_display import progress_bar
from perdure.cli.terminal.screen import count, err, local_time, out, report
from perdure.client import Client
from perdure.client.replay import Replay
from perdure.core.base_record import Json
from perdure.core.costs import Cost, dollars
from perdure.core.errors import ConfigurationError
from perdure.core.records.replay_records import WHY_STOPPED, ReplayInfo, ReplayResult
from perdure.core.text import clip
from perdure.observability.redaction import describe
from perdure.plumbing.background import first_of

Scores = dict[str, float]
"""Each reply's score, by the reply's id."""
_STYLES = {"effects": "red", "incomplete": "yellow", "wording": "cyan"}


async def run(app: App, name: str | None, options: Json, score: str | None, as_json: bool) -> Exit:
    scorer = app.function(score, "--score") if score else None
    if scorer and options["rules_only"]:
        raise ConfigurationError("With --rules-only there is no new reply, so leave --score out.")
    with redirect_stdout(sys.stderr):  # what the app prints must not end up in the report
        async with reading() as client:
            agent = app.choose(name or await _agent_of_sessions(client, app, options))
            with catching(signal.SIGINT) as ctrl_c:
                replay = await client.replay(agent, others=app.agents.values(), **options)
                if await first_of(_follow(replay), ctrl_c.wait()):
                    err.say(f"To take it up where it stopped, run this again with --id {replay.id}")
                    return Exit.CTRL_C
            info, results = await replay.info(), await replay.results()
        scores = await _score(scorer, results) if scorer else {}
    _show(info, results, scores, as_json)
    if info.progress.stopped:
        err.say(f"To take it up where it stopped, run this again with --id {info.id}")
    if info.progress.effects:
        return Exit.FAILED
    has_failed = any(result.has_failed for result in results)
    return (
        Exit.UNFINISHED if has_failed or not all(map(math.isfinite, scores.values())) else Exit.OK
    )


async def show(id: str, as_json: bool) -> None:
    async with reading() as client:
        replay = await client.get_replay(id)
        _show(await replay.info(), await replay.items(), {}, as_json)


async def replays(query: Json, as_json: bool) -> None:
    if_empty = f"There are no {such(query, 'replays')}."
    show_rows(await fetch(lambda client: client.replays(**query), if_empty), as_json, _row)


async def cancel(id: str, as_json: bool) -> None:
    async with reading() as client:
        await (replay := await client.get_replay(id)).cancel()
        info = await replay.info()
    report(as_json, info.model_dump(), f"Cancelled: {info.progress}.", err)


async def export(session: str, file: Path, as_json: bool) -> None:
    async with reading() as client:
        case = await client.export_case(session)
    try:
        await asyncio.to_thread(_write, file, case)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {file}: {error.strerror}. Give another --case."
        ) from None
    replies = count(len(case["replies"]), "reply", "replies")
    words = f"Wrote {replies} to {file}. It has the session's whole text, so mind who gets it."
    report(as_json, {"case": str(file), "replies": len(case["replies"])}, words, err)


def _write(file: Path, case: Json) -> None:
    """Write a case in ASCII, which no editor's guess at an encoding can change."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(json.dumps(case, indent=1).encode() + b"\n")


async def _agent_of_sessions(client: Client, app: App, options: Json) -> str | None:
    """The agent of the sessions that were named, if they all have the same and it leads the app."""
    names = {(await client.session(id)).agent for id in options.get("sessions") or ()}
    return next((agent.name for agent in app.leaders if names == {agent.name}), None)


async def _follow(replay: Replay) -> None:
    with progress_bar(replay.id, "Replay", sums_up=False) as show:

        async def watch() -> None:
            while True:
                show(await replay.progress())
                await asyncio.sleep(0.5)

        await first_of(replay.wait(), watch())


async def _score(scorer: Callable[..., Any], results: Sequence[ReplayResult]) -> Scores:
    """A score that fails is NaN, since the replay that was paid for must still be reported."""
    scores: Scores = {}
    for result in results:
        if not (result.recorded and result.replayed and result.replayed.finished_reason):
            continue
        scores[result.reply_id] = math.nan
        try:
            value = scorer(result.recorded, result.replayed)
            value = await value if inspect.isawaitable(value) else value
            problem = f"returned {clip(repr(value), 80)}. Return a number"
        except Exception as error:
            value, problem = None, f"raised {describe(error)}"
        with suppress(OverflowError):
            scores[result.reply_id] = float(value) if isinstance(value, Real) else math.nan
        if not math.isfinite(scores[result.reply_id]):
            err.say(f"For reply {result.reply_id}, --score {problem}.", style="red")
    return scores


def _show(info: ReplayInfo, results: Sequence[ReplayResult], scores: Scores, as_json: bool) -> None:
    scores = {id: score for id, score in scores.items() if math.isfinite(score)}
    mean, progress = fmean(scores.values()) if scores else None, info.progress
    if as_json:
        rows = [result.model_dump() | {"score": scores.get(result.reply_id)} for result in results]
        out.json(info.model_dump() | {"score": mean, "results": rows})
        return
    # Those that matter most come last, where a terminal still shows them.
    for verdict in reversed(_STYLES):
        for result in (one for one in results if one.verdict == verdict):
            if result.recorded or not progress.stopped:
                _show_result(result, scores.get(result.reply_id))
    out.say(str(progress), style="bold")
    if progress.stopped:
        out.say(WHY_STOPPED[progress.stopped], style="yellow")
    recorded = dollars(Cost(progress.recorded_cost, progress.recorded_unpriced_calls))
    out.say(f"Cost: {recorded or '$0'} as recorded, {dollars(progress) or '$0'} as replayed")
    if mean is not None:
        out.say(f"Score: {mean:.3g}, the mean of {count(len(scores), 'reply', 'replies')}")


def _show_result(result: ReplayResult, score: float | None) -> None:
    where = f"  session {result.session}  reply {result.reply_id}"
    scored = "" if score is None else f"  score {score:.3g}"
    out.say((result.verdict, _STYLES[result.verdict]), where + scored)
    out.quote(filter(None, [*(one.summary for one in result.differences), result.reason]))


def _row(info: ReplayInfo) -> dict[str, str]:
    return {
        "REPLAY": info.id,
        "AGENT": info.agent,
        "VERSION": info.version or "",
        "STARTED": local_time(info.created_at),
        "COST": dollars(info.progress),
        "STOPPED": info.progress.stopped or "",
        "PROGRESS": str(info.progress),
    }
