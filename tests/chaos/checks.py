"""The guarantees. Each check holds what Perdure says against the ledger, and yields breaches."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from perdure import Draft
from tests.chaos.plans import AT_MOST_ONCE, EXTERNAL, GATED

REPEATED, STUCK, LOST, OTHER = KINDS = (
    "effects repeated",
    "replies stuck",
    "events lost",
    "other breaches",
)


class Breach(NamedTuple):
    kind: str
    session: str
    what: str


async def check_session(client, session, watched, notes):
    """`watched` has each of the session's replies, in order, and `notes` are the ledger's."""
    by_kind = defaultdict(list)
    for note in notes:
        if getattr(note, "session", None) == session:
            by_kind[note.kind].append(note)
    found = list(_entries(by_kind))
    messages = {message.id: message for message in await client.history(session)}
    events = []
    for one in watched:
        if await one.reply.status() != "ended":
            found.append((STUCK, f"{one.reply.id} after {[e.type for e in one.steady[-3:]]}"))
            continue
        events += (stored := [event async for event in one.reply.events()])
        blocks = messages[one.reply.id].content if one.reply.id in messages else []
        found += _subscribers(one, stored)
        found += _ending(one, stored)
        found += _draft(one.fitful, blocks)
        found += _results(blocks, by_kind, one.was_interrupted)
    found += _turns(events, by_kind["request"])
    return [Breach(kind, session, what) for kind, what in found]


def _entries(notes):
    """A tool is entered once for each permission that it has had by then, and no more."""
    times, keys = Counter(), {}
    for entry in notes["entry"]:
        times[call := entry.call] += 1
        approved = {a.rerun for a in notes["approval"] if a.call == call and a.at < entry.at}
        if entry.tool in GATED and 0 not in approved:
            yield OTHER, f"{call} was entered unapproved"
        if entry.tool in AT_MOST_ONCE and times[call] > len(approved | {0}):
            yield REPEATED, f"{call} was entered {times[call]} times"
        if keys.setdefault(call, entry.key) != entry.key:
            yield OTHER, f"{call} ran again with another idempotency key"
    if len(set(keys.values())) < len(keys):
        yield OTHER, "two calls share an idempotency key"


def _subscribers(watched, stored):
    if [event.offset for event in stored] != list(range(1, len(stored) + 1)):
        yield LOST, f"the offsets of {watched.reply.id} are not 1, 2, 3, ..."
    for name, seen in (("steady", watched.steady), ("fitful", watched.fitful)):
        if seen != stored:
            offsets = [event.offset for event in seen]
            yield LOST, f"the {name} subscriber got {offsets} of {len(stored)} events"


def _ending(watched, stored):
    types = [event.type for event in stored]
    if [at for at, type in enumerate(types) if type.startswith("REPLY_")] != [0, len(types) - 1]:
        yield OTHER, f"{watched.reply.id} does not start and end once each"
    elif (reason := stored[-1].finished_reason) != "completed" and not (
        reason == "interrupted" and watched.was_interrupted
    ):
        yield OTHER, f"{watched.reply.id} ended as {reason}: {stored[-1].error}"
    ends = Counter(event.tool_call_id for event in stored if event.type == "TOOL_RESULT_END")
    yield from ((OTHER, f"{call} ended {n} times") for call, n in ends.items() if n > 1)
    questions = Counter(
        (call.id, call.rerun)
        for event in stored
        if event.type.startswith("REQUIRE_")
        for call in event.tool_calls
    )
    yield from ((OTHER, f"{call} was asked {n} times") for call, n in questions.items() if n > 1)


def _draft(events, blocks):
    draft = Draft()
    for event in events:
        draft.add(event)
    words = [word.split(":") for word in draft.text.split()]
    if len({(turn, number) for turn, _, number in words}) < len(words):
        yield OTHER, f"the draft holds a token twice: {draft.text}"
    if len({(turn, mark) for turn, mark, _ in words}) > len({turn for turn, _, _ in words}):
        yield OTHER, f"the draft mixes two attempts: {draft.text}"
    drafted, stored = _gist(draft.message.content), _gist(blocks)
    if drafted != stored:
        only = [b for b in drafted if b not in stored], [b for b in stored if b not in drafted]
        yield OTHER, f"the draft has {only[0]} where the transcript has {only[1]}"


def _gist(blocks):
    """Concurrent results start in one order and finish in another, so those are sorted."""
    said = [(b.id, b.text if b.type == "text" else b.input) for b in blocks if not _is_result(b)]
    return said + sorted((b.id, str(b.state), b.text.strip()) for b in blocks if _is_result(b))


def _is_result(block):
    return block.type == "tool_result"


def _results(blocks, notes, was_interrupted):
    calls = {block.id: block for block in blocks if block.type == "tool_call"}
    results = list(filter(_is_result, blocks))
    if sorted(calls) != sorted(result.id for result in results):
        yield OTHER, f"the calls {list(calls)} have the results {[r.id for r in results]}"
        return
    for result in results:
        about = {kind: [n for n in notes[kind] if n.call == result.id] for kind in _ABOUT_CALLS}
        if any(e.origin != json.loads(calls[result.id].input)["origin"] for e in about["entry"]):
            yield OTHER, f"{result.id} ran with the input of an abandoned turn"
        if not _is_true(result, about, was_interrupted):
            yield OTHER, f"{result.id} is {result.state} ({result.text.strip()!r}), after {about}"


_ABOUT_CALLS = ("entry", "effect", "denial", "submission")


def _is_true(result, notes, was_interrupted):
    """Whether the ledger bears a result out."""
    admits_doubt = "may or may not have taken effect" in result.text
    match result.state:
        case "success":
            ends = (f"receipt:{note.mark}" for note in notes["effect"] + notes["submission"])
            return result.text.strip().endswith(tuple(ends))
        case "denied":
            return bool(notes["denial"]) and (admits_doubt or not notes["entry"])
        case "interrupted":
            is_harmless = result.name not in AT_MOST_ONCE | EXTERNAL or not notes["entry"]
            return was_interrupted and (admits_doubt or is_harmless or "receipt:" in result.text)
    return result.name in AT_MOST_ONCE and admits_doubt and "outcome_unknown" in result.metadata


def _turns(events, requests):
    """An attempt that was frozen may still send its request. One that begins later may not."""
    stored = [event.created_at.timestamp() for event in events if event.type == "MODEL_CALL_END"]
    for request in requests:
        if request.turn < len(stored) and request.attempt_began > stored[request.turn]:
            yield OTHER, f"turn {request.turn} was requested again after it was stored"
