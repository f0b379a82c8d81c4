"""A provider's tool, citations and generated files, on each page that shows them."""

from playwright.async_api import expect

from tests.gateway.console.browser.steps import in_the_shared_loop
from tests.support.provider_turns import FOUND, REMOTE, TABLE, TRAP

pytestmark = in_the_shared_loop


async def test_a_search_streams_and_nothing_from_it_loads_or_runs(console, tmp_path):
    whose = {"owner": "adam", "labels": console.labels}
    reply = await console.client.start("shop", f"research {tmp_path / 'found'}", **whose)
    page = await console.open("adam", "admin", f"chat?session={reply.session}")
    tool = page.locator(".tool")
    await expect(tool.locator("summary")).to_have_text("Web search Query: tides Running")
    (tmp_path / "found").touch()
    await expect(tool.locator("summary")).to_have_text("Web search Query: tides $0.0100 Done")
    texts = ["Let me look.", "🌊 High tide is at noon [1] today. [1][2]"]
    await expect(page.locator(".markdown")).to_have_text(texts)
    await expect(page.locator(".markdown strong")).to_have_text("at noon")
    await tool.locator("summary").press("Enter")
    await expect(tool.locator("pre")).to_have_text(FOUND.output)

    async def check_sources_and_files():
        sources = [f"Tide table · tides.example {TABLE.quote}", f"{TRAP.title} · {TRAP.url}"]
        await expect(page.locator(".sources li")).to_have_text(sources)
        away = page.locator("main a[target]:not(.button)")
        assert await away.evaluate_all("all => all.map(a => a.href)") == [
            TABLE.url,
            REMOTE.source.url,
        ]
        await expect(page.locator("main img")).to_have_js_property("naturalWidth", 1)
        drawing = await page.get_by_role("link", name="drawing.svg").get_attribute("href")
        download = await page.request.get(drawing)
        assert download.headers["content-type"] == "application/octet-stream"
        await console.check_accessibility(page)

    await check_sources_and_files()
    await reply.result()
    await console.go(page, f"session?id={reply.session}")
    steps = page.locator(".steps summary")
    await expect(steps).to_contain_text(["$0.0130 + unpriced", "$0.0100"])
    await expect(page.locator(".totals")).to_contain_text("$0.0130 + unpriced")
    await steps.first.press("Enter")
    await check_sources_and_files()

    await console.go(page, "overview")
    await expect(page.locator(".total").last).to_have_text("$0.0130 + unpriced")
    await expect(page.get_by_role("row", name="shop 120 $0.0130 + unpriced")).to_be_visible()
    await expect(page.get_by_text("The cost leaves out 1 call of")).to_be_visible()
