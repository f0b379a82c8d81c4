"""Calls that may have happened, those that they hold, and what else an approver must know."""

import json
import re

import pytest
from playwright.async_api import expect

from tests.gateway.console.app import order
from tests.gateway.console.browser.steps import (
    PHONE,
    button,
    in_the_shared_loop,
    press,
    send,
    text_of,
)
from tests.support.common import until

pytestmark = in_the_shared_loop
LOST = order("pay", invoice="lost", euros=24)
INSIST = f"insist pay {json.dumps({'invoice': 'lost', 'euros': 24})}"
REFUND = order("refund", order="42", dollars=24)


async def test_a_doubt_is_in_the_inbox_until_it_is_settled_and_shows_so_everywhere(console):
    inbox = await console.open("maria", "approver", "inbox")
    paid, unpaid = await console.start(LOST), await console.start(LOST)
    chat = await console.open("alice", "user", f"chat?session={paid.session}", **PHONE)
    await console.go(timeline := await inbox.context.new_page(), f"session?id={paid.session}")
    lines = [chat.locator(".tool summary .badge"), timeline.locator(".steps summary .badge")]
    for line in lines:
        await expect(line).to_have_text("May have happened")
    await chat.get_by_role("link", name="Go to this call").click()
    await expect(chat.get_by_role("article")).to_contain_text("Someone else must answer")
    await chat.go_back()

    await expect(inbox).to_have_title("(2) Inbox · Perdure")
    first, second = await inbox.get_by_role("article").all()
    for words in ("This may already have happened.", "The bank hung up", "I will see to it."):
        await expect(first).to_contain_text(words)
    await press(first, "It happened…")
    await inbox.keyboard.type("Receipt R-17")
    for page in (inbox, chat, timeline):
        await console.check_accessibility(page)
    await press(first, "Record that it happened")
    await press(second, "It did not happen…")
    await press(second, "Record that it did not happen")
    findings = ["Happened, checked by maria", "Did not happen, checked by maria"]
    await expect(inbox.locator(".outcome")).to_contain_text(findings)
    await expect(inbox).to_have_title("Inbox · Perdure")
    for line in lines:
        await expect(line).to_have_text(findings[0])
    calls = [(await console.client.calls(reply.session))[0] for reply in (paid, unpaid)]
    assert [call.happened for call in calls] == [True, False]

    await console.go(inbox, "decided")
    await expect(inbox.locator("#decided .badge")).to_have_text(findings[::-1])
    await inbox.get_by_role("link", name=re.compile(findings[0])).click()
    await expect(inbox.get_by_role("article")).to_contain_text("Receipt R-17")
    await expect(inbox.get_by_role("article")).not_to_contain_text("Failed")


async def test_a_held_call_takes_the_place_of_its_doubt(console):
    doubt = await console.start(LOST)
    await console.start(REFUND)
    page = await console.open("maria", "approver", "inbox", **PHONE)
    await expect(page.get_by_role("article")).to_contain_text(["may already have", "Refund"])
    retry = order("pay", invoice="lost", euros=24.0, memo="Again")
    await console.start(retry, session=doubt.session)
    await expect(page.get_by_role("article")).to_contain_text(["same thing twice", "Refund"])
    await expect(page.get_by_role("article")).to_have_count(2)
    await expect(page).to_have_title("(2) Inbox · Perdure")
    held = page.get_by_role("article").first
    await expect(held.get_by_role("caption")).to_have_text("The two differ in Memo.")
    await expect(held.locator(".differs td")).to_have_text(["Not given", "Again"])
    await expect(held).to_contain_text("The bank hung up before it answered.")
    await expect(button(held, "Approve")).to_have_count(0)
    await console.check_accessibility(page)


@pytest.mark.parametrize(
    ("finding", "answer", "happened", "result", "still_in_doubt"),
    [
        ("It happened…", "Do not run it again", True, "denied", 0),
        ("It happened…", "Both are wanted, so run it", True, "success", 0),
        ("It did not happen…", "Run this call", False, "success", 0),
        ("It did not happen…", "Do not run it", False, "denied", 0),
        ("I cannot tell…", "Run it anyway", None, "success", 0),
        ("I cannot tell…", "Do not run it", None, "denied", 1),
        ("Edit…", "Approve with these changes", None, "success", 0),
    ],
)
async def test_one_answer_settles_a_doubt_and_its_retry(
    console, finding, answer, happened, result, still_in_doubt
):
    reply = await console.start(INSIST)
    page = await console.open("maria", "approver", "inbox")
    await expect(page).to_have_title("(1) Inbox · Perdure")
    await press(page, finding)
    await press(page, answer)
    await reply.result()
    earlier, retry = await console.client.calls(reply.session)
    assert (earlier.happened, retry.result) == (happened, result)
    await expect(page.get_by_role("article").first).to_contain_text("by maria")
    await expect(page.locator(".call:not(.settled)")).to_have_count(still_in_doubt)


async def test_a_call_that_is_stopped_inside_its_tool_may_have_happened(console):
    session = (await console.start("Hello")).session
    page = await console.open("alice", "user", f"chat?session={session}")
    await send(page, order("pay", invoice="slow", euros=1))

    async def is_claimed():
        return any(call.state == "allowed" for call in await console.client.calls(session))

    await until(is_claimed)
    await press(page, "Stop")
    await expect(page.locator(".tool summary .badge")).to_have_text("May have happened")


async def test_regenerate_and_edit_warn_first_and_the_chat_keeps_what_stands(console):
    session = (await console.start(order("pay", invoice="7", euros=24))).session
    page = await console.open("alice", "user", f"chat?session={session}", **PHONE)
    warning = page.get_by_role("dialog", name="Before you go on")
    await button(page, "Edit").click()
    await press(page, "Send again")
    await expect(warning).to_contain_text("Invoice: 7, Euros: 24")
    await console.check_accessibility(page)
    await press(warning, "Cancel")
    await press(page.get_by_role("dialog", name="Edit your message"), "Cancel")
    assert (await console.client.session(session)).rewinds == 0

    await press(page, "Regenerate")
    await press(warning, "Regenerate anyway")
    await expect(page.get_by_role("article")).to_contain_text("Someone else must answer")
    inbox = await console.open("maria", "approver", "inbox")
    for words in ("has already happened", "Regenerate", "The two are exactly the same."):
        await expect(inbox.get_by_role("article")).to_contain_text(words)
    await press(inbox, "Deny…")
    await press(inbox, "Deny this call")
    await expect(page.locator(".tool summary")).to_contain_text("Denied by maria")
    await expect(page.locator("#dropped li")).to_have_text(
        re.compile(r"Pay\s*Happened\s+Invoice: 7")
    )


async def test_an_approver_learns_that_a_rule_stopped_the_call(console, tmp_path):
    reply = await console.start(order("ship", embargo=str(embargo := tmp_path / "embargo")))
    page = await console.open("maria", "approver", "inbox", **PHONE)
    embargo.touch()
    await press(page, "Approve")
    for words in ("Approved by maria", "Nothing ran.", "under an embargo"):
        await expect(page.locator(".outcome")).to_contain_text(words)
    for path in ("decided", f"session?id={reply.session}"):
        await console.go(page, path)
        await expect(page.get_by_text("Not run: a rule forbids it")).to_be_visible()


async def test_a_message_shows_on_the_card_and_must_be_read_before_an_approval(console):
    reply = await console.start(REFUND)
    page = await console.open("maria", "approver", "inbox")
    await console.go(timeline := await page.context.new_page(), f"session?id={reply.session}")
    card = page.get_by_role("article")
    await press(card, "Deny…")
    await page.keyboard.type("I was about to")

    async def write(text, on_busy):
        await console.client.start("shop", text, session=reply.session, on_busy=on_busy)
        await expect(card.get_by_role("blockquote").last).to_contain_text(text)

    await write("Do not refund, I found it", "steer")
    await expect(timeline.locator("#unread")).to_contain_text("Do not refund, I found it")
    await expect(card.get_by_label("Why not?")).to_have_value("I was about to")
    await page.keyboard.press("Escape")
    console.expect_errors("status of 409")
    for _ in range(2):  # being refused does not count as having read it
        async with page.expect_response("**/answer") as response:
            await press(card, "Approve")
        assert (await response.value).status == 409
        await expect(card.locator("form[aria-busy]")).to_have_count(0)
        await expect(card.get_by_role("alert").first).to_contain_text("Nothing was approved")
    await console.check_accessibility(page)

    await press(card, "I have read it")
    await write("No, do refund it", "queue")
    await press(card, "Approve")
    await expect(card.get_by_role("alert").first).to_contain_text("a message has come")
    assert await reply.status() == "parked"
    await press(card, "I have read it")
    await press(card, "Approve")
    await expect(card).to_contain_text("Approved by maria")


async def test_a_card_that_lacks_a_message_cannot_approve_but_can_deny(console):
    reply = await console.start(REFUND)
    page = await console.stranger()
    await console.sign_in(page, "maria", "approver")
    await page.route(
        "**/inbox",
        lambda route: route.continue_() if route.request.is_navigation_request() else route.abort(),
    )
    console.expect_errors("status of 409", "net::ERR_")
    await page.goto("inbox")
    await console.client.start("shop", "Do not refund", session=reply.session, on_busy="steer")
    await press(card := page.get_by_role("article"), "Approve")
    await expect(card.get_by_role("alert").first).to_contain_text("a message has come")
    await page.unroute("**/inbox")
    await expect(card.get_by_role("blockquote")).to_contain_text("Do not refund")
    await press(card, "Deny…")
    await press(card, "Deny this call")
    assert await text_of(reply) == "You said: Do not refund"
    assert [call.result for call in await console.client.calls(reply.session)] == ["denied"]
