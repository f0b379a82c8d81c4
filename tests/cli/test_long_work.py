"""`batch`, `schedule`, and the chat's questions, sleeps and handoffs."""

import json
import signal
from pathlib import Path

import pytest

from perdure import ConfigurationError
from perdure.cli.commands import batch_file
from perdure.cli.process import app_loading
from tests.cli.program import APP
from tests.models.servers import Answer, FakeProvider
from tests.support.common import until

ASK = 'ask_user {"question": "Which hat?", "options": ["red", "blue"]}'
TEAM = """
from perdure import Agent
from perdure.testing import ScriptedModel, call
helper = Agent("helper", model=ScriptedModel())
billing = Agent("billing", model=ScriptedModel(None, "Billing here.", "Still billing."))
tools = [helper.as_tool()]
model = ScriptedModel(call("transfer_to_billing"))
triage = Agent("triage", model=model, handoffs=[billing], tools=tools)
"""
BANK = """
from perdure import Agent, tool
from perdure.testing import ScriptedModel, call
@tool(permission="allow")
def pay():
    raise TimeoutError
payer = Agent("payer", model=ScriptedModel(call("pay"), "I could not tell."), tools=[pay])
"""


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


async def test_a_batch_is_taken_up_after_ctrl_c_and_runs_nothing_twice(perdure, client):
    Path("in.jsonl").write_text('"one"\n\n{"input": "hold", "id": 7}\n"fail"\n')
    running = perdure.start("batch", APP, "in.jsonl")
    await until(Path("holding").exists)
    running.process.send_signal(signal.SIGINT)
    assert "Run this again" in (await running.ended(130)).err
    Path("release").touch()

    ended = await perdure("batch", APP, "in.jsonl", code=1)
    one, held, failed = lines(ended.out)
    assert (one["line"], one["text"], one["status"]) == (1, "Heard one on turn 1.", "completed")
    assert (held["line"], held["id"], held["text"]) == (3, 7, "Outcome success: released")
    assert "model is down" in failed["error"] and "2 of 3 completed, 1 failed" in ended.err
    assert "Line 4: the model is down" in ended.err
    await perdure("batch", APP, "in.jsonl", "--retry-failed", "-o", "out.jsonl", code=1)
    assert lines(Path("out.jsonl").read_text())[:2] == [one, held]
    assert [len(await client.replies(it["session"])) for it in (one, held, failed)] == [1, 1, 2]

    [listed] = (await perdure("batches", "--json")).json
    other = await perdure("batch", APP, "-", "--id", listed["id"], input='"x"', code=4)
    assert "other items" in other.err
    assert (
        "holds the items" in (await perdure("batch", APP, "in.jsonl", "-o", "in.jsonl", code=2)).err
    )


async def test_a_batch_has_a_bar_and_is_its_own_worker(perdure):
    Path("in.jsonl").write_text('"one"\n"hold"\n')
    terminal = perdure.at_terminal("batch", APP, "in.jsonl", "-o", "out.jsonl")
    await terminal.expect("━", "1 of 2 completed, 1 running")
    Path("release").touch()
    await terminal.ended()
    assert [one["status"] for one in lines(Path("out.jsonl").read_text())] == ["completed"] * 2


async def test_a_batch_that_waits_for_a_person_says_so_and_can_be_cancelled(perdure, client):
    items = json.dumps('pay {"to": "a"}') + '\n"hi"'
    ended = await perdure("batch", APP, "-", "--id", "b", input=items, code=3)
    assert [one["status"] for one in lines(ended.out)] == ["parked", "completed"]
    assert lines(ended.out)[0]["waits_for"] == {"approver": 1}
    for shown in (ended.err, (await perdure("batches")).out):
        assert "1 parked; 1 call waits for approver" in shown
    await perdure("cancel-batch", "b")
    assert (await (await client.get_batch("b")).wait()).failed == 1
    assert "1 of 2 completed, 1 failed" in (await perdure("batches")).out


async def test_a_batch_fails_on_an_answer_that_is_cut_off_until_it_is_retried(perdure):
    Path("cut.py").write_text("import perdure\na = perdure.Agent('a', model='openai:fake')")
    with FakeProvider(Answer("The total is $1", stop="length"), "The total is $125.") as provider:
        options = {"input": '"Sum"', "env": provider.env}
        cut = await perdure("batch", "cut.py", "-", code=1, **options)
        whole = await perdure("batch", "cut.py", "-", "--retry-failed", **options)
    assert "Line 1: The answer was cut off" in cut.err and lines(cut.out)[0]["status"] == "failed"
    assert lines(whole.out)[0]["text"] == "The total is $125."


async def test_a_batch_that_completes_with_a_call_in_doubt_still_needs_a_person(perdure):
    Path("bank.py").write_text(BANK)
    ended = await perdure("batch", "bank.py", "-", input='"Pay"', code=3)
    assert [(one["status"], one["in_doubt"]) for one in lines(ended.out)] == [("completed", 1)]
    assert "1 call may have happened. See `perdure unsettled`." in ended.err


def test_a_batch_file_is_read_as_people_save_it(tmp_path):
    record = '{"id": 1, "total": 19.90}'
    text = f'"a\u2028b"\r\n\r\n  \r\n\ufeff{record} \r\n{{"input": "c", "want": 3}}'
    for encoding in ("utf-8-sig", "utf-16"):
        (file := tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
        assert batch_file.read(str(file)).lines == [
            (1, "a\u2028b", {}),
            (4, record, {"id": 1}),
            (5, "c", {"fields": {"want": 3}}),
        ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input": "a",}', "not JSON"),
        ("plain words", "not JSON"),
        ('["a", "b"]', "a list"),
        ("null", "null"),
        ('" "', "empty"),
        ('{"input": null}', "empty"),
        ('{"input": 5}', "malformed"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named_by_its_number(tmp_path, line, cause):
    (file := tmp_path / "in.jsonl").write_text(f'"fine"\n\n{line}\n')
    with pytest.raises(ConfigurationError, match=f"in.jsonl, line 3: .*{cause}"):
        batch_file.read(str(file))


async def test_schedules(perdure, client, world):
    command = ("schedule", world.session, "clerk", "Good morning")
    assert "bad hour" in (await perdure(*command, "--cron", "0 25 * * *", code=2)).err
    assert (await perdure(*command, "--every", "1000d", "--overlap", "--json")).json["overlap"]
    made = await perdure(*command, "--cron", "0 9 29 2 *", "--timezone", "Asia/Tokyo", "--json")
    assert made.json["next_at"].endswith("-02-29T00:00:00+00:00")
    assert "0 9 29 2 * (Asia/Tokyo)" in (await perdure("schedules")).out
    await perdure("unschedule", world.session)
    await perdure("unschedule", world.session, code=5)


async def test_a_schedule_shows_what_it_skipped_and_whom_it_needs(perdure, park, client, world):
    reply = await park('pay {"to": "a"}')
    await client.schedule(world.queue, "clerk", "Hi", every=1, session=reply.session)

    async def has_skipped():
        return "queued" in ((await client.get_schedule(world.queue)).last_skip_reason or "")

    await until(has_skipped)
    listed = await perdure("schedules")
    await client.unschedule(world.queue)
    assert "1 call waits for approver" in listed.out and "SKIPPED" in listed.out
    assert f"{world.queue} last skipped" in listed.err


async def test_a_line_answers_a_question_and_wakes_a_sleeper(perdure, client, world):
    chat = perdure.at_terminal("chat", APP, "--session", world.session)
    await chat.answer(">", ASK)
    await chat.expect("Which hat?", "2. blue")
    await chat.answer("Answer:", "2")
    await chat.expect("Outcome success: blue")
    await chat.answer(">", 'sleep {"seconds": 9999}')
    await chat.expect("Asleep until")
    assert "UNTIL" in (await perdure("sessions")).out
    await chat.answer(">", "up")
    await chat.expect("woke you early", "Heard up")

    piped = await perdure("chat", APP, input=f"{ASK}\n\ngreen\nbye\n")
    assert piped.out.splitlines() == ["Outcome success: green", "Heard bye on turn 3."]
    assert (await perdure("release", world.session, "--json")).json["released_from"] is None


async def test_a_chat_carries_on_with_the_agent_that_it_was_handed_to(perdure):
    Path("team.py").write_text(TEAM)
    ended = await perdure("chat", "team.py", input="hi\nagain\n")
    assert ended.out == "Billing here.\nStill billing.\n" and "handed to billing" in ended.err


def test_an_apps_sub_agents_are_not_served_in_their_own_right(tmp_path):
    (app := tmp_path / "served_team.py").write_text(TEAM)
    assert [agent.name for agent in app_loading.load(str(app)).served] == ["billing", "triage"]


async def test_submit_takes_an_options_number(perdure, park):
    reply = await park(ASK)
    [asked] = (await reply.status()).pending
    await perdure("submit", reply.session, asked.id, "2")
    assert (await reply.result()).text == "Outcome success: blue"
