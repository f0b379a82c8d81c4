"""Questions, sleeps, handoffs, batches and schedules, as people see them."""

import uuid

from playwright.async_api import expect

from tests.gateway.console.app import order
from tests.gateway.console.browser.steps import PHONE, button, in_the_shared_loop, press, send

pytestmark = in_the_shared_loop


async def test_a_question_a_sleep_and_a_handoff_in_a_chat(console):
    reply = await console.start(
        order("ask_user", question="Which <b>hat</b>?", options=["Red", "Blue"])
    )
    page = await console.open("alice", "user", f"chat?session={reply.session}", **PHONE)
    await expect(page.get_by_role("article")).to_contain_text("Which <b>hat</b>?")
    await console.check_accessibility(page)
    await press(page, "Blue")
    await expect(page.get_by_text("It ended as success: Blue")).to_be_visible()
    await reply.result()

    await send(page, order("sleep", seconds=9999))
    await expect(page.locator("#standing")).to_contain_text("Asleep until")
    admin = await console.open("adam", "admin", "sessions")
    await expect(admin.get_by_role("row").last).to_contain_text("Asleep until")
    await send(page, order("transfer_to_other"))
    await expect(page.locator("#agent-name")).to_have_text("other")
    await console.go(admin, f"session?id={reply.session}")
    await expect(admin.get_by_text("From shop to other").first).to_be_visible()


async def test_a_batchs_failures_can_be_seen_and_retried(console, tmp_path):
    inputs, id = ["hello", f"fail {tmp_path}/mended"], uuid.uuid4().hex
    await (await console.client.batch("shop", inputs, id=id, labels=console.labels)).wait()
    page = await console.open("adam", "admin", "jobs", **PHONE)
    await expect(page.get_by_role("row").last).to_contain_text("1 of 2 completed, 1 failed · $")
    await console.check_accessibility(page)
    await page.get_by_role("link", name=id).click()
    await page.get_by_role("link", name="Failed").click()
    await expect(page.get_by_role("row").last).to_contain_text("The model is out of order.")
    await console.is_live(page)
    await console.check_accessibility(page)
    (tmp_path / "mended").touch()
    await press(page, "Retry the failed")
    await expect(page.locator("#progress")).to_contain_text("2 of 2 completed")
    await expect(button(page, "Retry the failed")).to_be_disabled()


async def test_a_schedule_shows_its_next_firing_and_can_be_removed(console):
    when = {"cron": "0 9 29 2 *", "timezone": "Asia/Tokyo"}
    await console.client.schedule(uuid.uuid4().hex, "shop", "Hi", labels=console.labels, **when)
    options = {"timezone_id": "Asia/Tokyo", "locale": "en-GB"} | PHONE
    page = await console.open("adam", "admin", "jobs?kind=schedules", **options)
    await expect(page.locator("time")).to_contain_text("29 Feb")
    await expect(page.locator("time")).to_contain_text("09:00")
    await console.check_accessibility(page)
    await page.get_by_text("Remove…").click()
    await press(page, "Remove this schedule")
    await expect(page.get_by_text("No schedules here")).to_be_visible()


async def test_jobs_say_whom_they_need_and_what_they_skipped(console):
    id, refund = uuid.uuid4().hex, order("refund", order="A1", dollars=5)
    batch = await console.client.batch("shop", [refund], id=id, labels=console.labels)
    await console.client.schedule(id, "shop", refund, every=1, session=id, labels=console.labels)
    page = await console.open("adam", "admin", "jobs?kind=schedules", **PHONE)
    needs = page.get_by_role("link", name="1 call waits for approver")
    await expect(needs).to_be_visible()
    await expect(page.get_by_text("an earlier firing was still queued")).to_be_visible(
        timeout=30_000
    )
    await console.check_accessibility(page)
    await console.client.unschedule(id)
    await console.go(page, f"batch?id={id}")
    await expect(needs).to_have_count(2)
    await console.check_accessibility(page)
    await batch.cancel()
    await expect(needs).to_have_count(0)
