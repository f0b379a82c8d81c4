"""Calls in doubt, the holds on later ones, private errors, and rewinds that share a transcript."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from alembic import op

from perdure.core.safety.effects import effect_key

revision = "0005"
down_revision = "0004"

Json = dict[str, Any]
_UNKNOWN = "Its outcome is unknown. It may already have happened."
_MAY_SAY_SO = "body LIKE '%may or may not%' OR body LIKE '%After the tool had returned%'"


def upgrade() -> None:
    _link_forks()
    _find_doubts()
    _restate_effects()
    _mark_errors_private()


def _link_forks() -> None:
    for name in ("source", "kept_for", "base"):
        op.add_column("perdure_sessions", sa.Column(name, sa.Text))
        _partial_index(f"perdure_sessions_{name}", "perdure_sessions", [name], name)
    op.add_column("perdure_sessions", sa.Column("base_until", sa.BigInteger))
    forks = {
        row.id: row
        for row in _run("""
            SELECT f.id, f.forked_from, f.hidden, f.reply_id, s.rewinds
            FROM perdure_sessions f JOIN perdure_sessions s ON s.id = f.forked_from
            WHERE coalesce(f.owner, '') = coalesce(s.owner, '')
        """)
    }
    sources: dict[str, str] = {}
    for id, fork in forks.items():
        # An erased session's id may have gone to a fork of its own fork, which makes a circle.
        oldest = fork.forked_from
        while oldest in sources:
            oldest = sources[oldest]
        if oldest != id:
            sources[id] = fork.forked_from
            was_kept = fork.hidden and fork.rewinds and fork.reply_id is None
            _run(
                "UPDATE perdure_sessions SET source = :source, kept_for = :kept_for WHERE id = :id",
                source=fork.forked_from,
                kept_for=fork.forked_from if was_kept else None,
                id=id,
            )


def _find_doubts() -> None:
    op.add_column("perdure_calls", sa.Column("in_doubt_since", sa.Double))
    for name, first in {"doubts": "root_session", "oldest_doubt": "in_doubt_since"}.items():
        _partial_index(f"perdure_calls_{name}", "perdure_calls", [first], "in_doubt_since")
    # A record has only the start of its result, and a notice comes at the end.
    results = {}
    for _, body in _pages(f"SELECT id, body FROM perdure_entries WHERE ({_MAY_SAY_SO})"):
        head, block = itemgetter("head", "block")(json.loads(body))
        if block["type"] == "tool_result":
            output = block["output"]
            text = output if isinstance(output, str) else output[-1].get("text", "")
            results[head["id"], block["id"]] = text[-4000:]
    candidates = _run("""
        SELECT c.root_session, c.reply_id, c.id, c.record,
            coalesce(c.waiting_since, r.ended_at, r.created_at) AS since
        FROM perdure_calls c JOIN perdure_replies r ON r.id = c.reply_id
        WHERE c.record LIKE '%outcome_unknown%' OR c.record LIKE '%"interrupted"%'
            OR c.record LIKE '%"error"%' OR c.record LIKE '%"rerun"%'
    """)
    for session, reply_id, id, record, since in candidates:
        call = json.loads(record)
        cause = _cause_of_doubt(call, results.get((reply_id, id)) or call.get("output", ""))
        if call.get("rerun"):  # its reason quoted the exception
            call["reason"] = _UNKNOWN
        this = "WHERE root_session = :session AND id = :id"
        if cause:
            call |= {"in_doubt": True, "outcome_unknown": True, "cause": cause}
            marked = f"UPDATE perdure_calls SET in_doubt_since = :at, answered_by = :role {this}"
            role = call.get("answered_by", "approver")
            _run(marked, at=since, role=role, session=session, id=id)
        _run(
            f"UPDATE perdure_calls SET record = :r {this}", r=_encode(call), session=session, id=id
        )


def _cause_of_doubt(call: Json, output: str) -> str | None:
    verdict = call["decisions"][-1]["verdict"] if call.get("decisions") else None
    result = call.get("result")
    if call.get("read_only") or call.get("child") or verdict == "submitted" or result == "success":
        return None
    if call.get("outcome_unknown"):
        return (
            str(call.get("reason", "") if call.get("rerun") and not call.get("claim") else output)
            or _UNKNOWN
        )
    # Before format 0003 no call was marked read-only, so a repeatable one may well have been.
    claim, was_said = call.get("claim"), "may or may not" in output
    if result == "interrupted" and (was_said or (claim and not claim["repeatable"])):
        return "it was interrupted"
    if result == "error" and verdict == "expired":
        return "no result came within external_timeout"
    is_unsure = was_said or "After the tool had returned" in output
    return str(output) if result == "error" and claim and is_unsure else None


def _restate_effects() -> None:
    """Each row held a sentence for the model. An input that an approver replaced had none."""
    old = _run("SELECT id, session_id, body FROM perdure_effects ORDER BY session_id, id")
    op.execute("DELETE FROM perdure_effects")
    op.drop_index("perdure_effects_key", "perdure_effects")
    op.drop_column("perdure_effects", "key")
    op.drop_column("perdure_effects", "call_id")
    op.add_column("perdure_effects", sa.Column("tool", sa.Text, nullable=False, server_default=""))
    is_told = sa.Column("is_told", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("perdure_effects", is_told)
    op.create_index("perdure_effects_tool", "perdure_effects", ["session_id", "tool"])
    for session, rows in groupby(old, lambda row: row.session_id):
        for effect in _restated(session, list(rows)):
            _run(
                "INSERT INTO perdure_effects (session_id, tool, is_told, body) "
                "VALUES (:session, :tool, :is_told, :body)",
                session=session,
                tool=effect["name"],
                is_told=effect["is_dropped"],
                body=_encode(effect),
            )


def _restated(session: str, rows: list[Any]) -> list[Json]:
    own: dict[str, list[str]] = {}
    for (record,) in _run("SELECT record FROM perdure_calls WHERE root_session = :s", s=session):
        call = json.loads(record)
        own.setdefault(effect_key(call["name"], call.get("input", "")), []).append(call["id"])
    effects: list[Json] = []
    for row in rows:
        old = json.loads(row.body)
        if not old.get("description"):
            for effect in effects[-1:]:
                effect["input_keys"].append(old["key"])
            continue
        name, _, rest = old["description"].partition(" ")
        input, _, outcome = rest.rpartition(" (")
        ids = own.get(old["key"], [])
        id = old["call_id"] if old["call_id"] in ids else ids[-1] if ids else f"effect-{row.id}"
        own[old["key"]] = [other for other in ids if other != id]
        effects.append(
            {"session": session, "id": id, "name": name, "input": input, "input_keys": [old["key"]]}
            | {"status": "happened" if outcome == "ran)" else "may_have_happened"}
            | {"under": old["call_id"], "is_dropped": old["call_id"] is None}
        )
    return effects


def _mark_errors_private() -> None:
    """Nothing says which of the stored errors quote an exception, so each is taken to."""
    is_error = """body LIKE '%"state":"error"%'"""
    for id, body in _pages(f"SELECT id, body FROM perdure_entries WHERE {is_error}"):
        entry = json.loads(body)
        if entry["block"]["type"] == "tool_result" and entry["block"]["state"] == "error":
            entry["block"]["private"] = True
            _run("UPDATE perdure_entries SET body = :b WHERE id = :id", b=_encode(entry), id=id)
    # The notice of a failure is the last delta before the end of its result.
    notices = _run("""
        SELECT d.reply_id, d.position FROM perdure_events e
        JOIN perdure_events d ON d.reply_id = e.reply_id AND d.position = e.position - 1
        WHERE e.body LIKE '%"TOOL_RESULT_END"%"state":"error"%'
            AND d.body LIKE '%"TOOL_RESULT_TEXT_DELTA"%'
    """)
    for reply_id, position in notices:
        _run(
            """UPDATE perdure_events SET body = '{"private":true,' || substr(body, 2)
            WHERE reply_id = :reply_id AND position = :position""",
            reply_id=reply_id,
            position=position,
        )
    asks = _run("""
        SELECT reply_id, position, body FROM perdure_events
        WHERE body LIKE '%"REQUIRE_USER_CONFIRM"%"reason":"Its outcome is unknown:%'
    """)
    for reply_id, position, body in asks:
        event = json.loads(body) | {"reason": _UNKNOWN}
        _run(
            "UPDATE perdure_events SET body = :b WHERE reply_id = :id AND position = :at",
            b=_encode(event),
            id=reply_id,
            at=position,
        )


def _pages(query: str) -> Iterator[Any]:
    after = 0
    while page := _run(f"{query} AND id > :after ORDER BY id LIMIT 500", after=after):
        yield from page
        after = page[-1].id


def _run(statement: str, **values: object) -> list[Any]:
    # SQLAlchemy would take the colon in `"state":"error"` or `"private":true` for a parameter's.
    result = op.get_bind().execute(sa.text(statement.replace('":', '"\\:')), values)
    return list(result) if result.returns_rows else []


def _encode(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


def _partial_index(name: str, table: str, columns: list[str], not_null: str) -> None:
    where = sa.text(f"{not_null} IS NOT NULL")
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)
