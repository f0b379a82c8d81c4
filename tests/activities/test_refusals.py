"""Whatever a provider refuses in a session, the session answers again, and remembers how."""

import json

import pytest

from perdure import Agent, DataBlock, ReplyFailed, Tool, tool
from tests.models.servers import APIS, Answer, Call, FakeProvider, HttpError
from tests.models.support import png
from tests.support.common import both_executions, events_of, recorder

every_api = pytest.mark.parametrize("api", APIS)


def helper(model, **options):
    return Agent("helper", model=model, retry_delay=0.01, **options)


async def ask(client, world, text="go"):
    """The answer, and how its requests were changed."""
    reply = await client.start("helper", text, session=world.session)
    events = await events_of(reply)
    changes = [e.value["change"] for e in events if getattr(e, "name", "") == "request_adapted"]
    return (await reply.result()).text, changes


def wire(request):
    return json.dumps(request.body)


def refusing(*parts, error):
    """A server's script: it refuses whatever request holds one of the parts."""
    return lambda request: error if any(part in wire(request) for part in parts) else "Ok"


@both_executions
async def test_an_image_that_is_too_tall_is_noted_from_then_on_by_any_worker(world, execution):
    tall, small, later = png(1280, 9000, "tall.png"), png(100, 100), png(200, 200)
    read = tool(lambda: [small, tall], name="read", read_only=True)
    with FakeProvider(Answer(calls=[Call("read")]), "One", "Two", expect_rejections=True) as server:
        agent = helper(server.model("anthropic"), tools=[read], execution=execution)
        async with world.serve(agent) as client:
            assert await ask(client, world) == ("One", ["without the attachment tall.png"])
        async with world.serve(agent) as client:
            assert await ask(client, world, ["And this?", later]) == ("Two", [])
            history = await client.history(world.session)

    last = wire(server.requests[-1])
    assert len(server.rejections) == 1
    assert [image.source.data in last for image in (tall, small, later)] == [False, True, True]
    assert "the provider refused it: tall.png" in last
    assert history[1].content[1].output == [small, tall]


@every_api
async def test_a_model_that_takes_no_images_is_sent_none_again(world, api):
    images = [png(100, height) for height in (100, 200)]
    error = HttpError(400, "This model does not support image input.")
    with FakeProvider(refusing("iVBOR", error=error)) as server:
        async with world.serve(helper(server.model(api))) as client:
            answers = [await ask(client, world, ["See?", image]) for image in images]
    assert answers == [("Ok", ["without any images"]), ("Ok", [])]
    assert len(server.requests) == 3


@every_api
async def test_a_bad_file_is_found_among_good_ones_whatever_the_wording(world, api):
    bad, good = DataBlock.from_bytes(b"%PDF-0", "application/pdf", "bad.pdf"), png(100, 900)
    with FakeProvider(refusing(bad.source.data, error=HttpError(422, "Nope."))) as server:
        async with world.serve(helper(server.model(api))) as client:
            await ask(client, world, [good, bad])
            assert await ask(client, world) == ("Ok", [])
    assert good.source.data in wire(server.requests[-1])


async def test_with_too_many_images_the_oldest_go(world):
    old, new = [png(3000, 100) for _ in range(20)], png(3000, 200)
    with FakeProvider("One", "Two", expect_rejections=True) as server:
        async with world.serve(helper(server.model("anthropic"))) as client:
            await ask(client, world, old)
            assert (await ask(client, world, [new]))[0] == "Two"
    last = wire(server.requests[-1])
    assert (old[0].source.data in last, new.source.data in last) == (False, True)


async def test_what_one_model_refused_is_still_sent_to_another(world):
    image = png(100, 100)
    with FakeProvider(refusing("iVBOR", error=HttpError(400, "Bad image.")), "Ok", "Ok") as server:
        for name in ("blind", "sighted"):
            async with world.serve(helper(server.model("openai", name))) as client:
                await ask(client, world, [image] if name == "blind" else "Again")
    assert image.source.data in wire(server.requests[-1])


@every_api
@pytest.mark.parametrize("wording", ["Invalid signature in thinking block.", "Nope."])
async def test_reasoning_that_is_no_longer_taken_is_left_out(world, api, wording):
    def serve(request):
        if "Old plan" in wire(request):
            return HttpError(400, wording)
        return Answer("Ok", thinking="New plan")

    with FakeProvider(Answer("One", thinking="Old plan"), serve) as server:
        async with world.serve(helper(server.model(api))) as client:
            answers = [await ask(client, world) for _ in range(3)]
    assert answers == [("One", []), ("Ok", ["without the earlier reasoning"]), ("Ok", [])]
    assert "New plan" in wire(server.requests[-1])


async def test_a_server_that_refuses_all_reasoning_is_paid_for_twice_at_most(world):
    def serve(request):
        if "reasoning_content" in wire(request):
            return HttpError(400, "property 'reasoning_content' is unsupported")
        return Answer("Ok", thinking="Hm.")

    with FakeProvider(serve) as server:
        async with world.serve(helper(server.model("openai"))) as client:
            assert [len((await ask(client, world))[1]) for _ in range(5)] == [0, 1, 1, 0, 0]


async def test_another_models_calls_are_told_as_text_where_reasoning_is_demanded(world):
    def demanding(request):
        if any("tool_calls" in m and "reasoning_content" not in m for m in request.messages):
            return HttpError(400, "Missing `reasoning_content` field in the assistant message")
        return "Ok"

    pay = recorder(permission="allow")
    primary = FakeProvider(Answer(calls=[Call("pay", {"x": "9"})]), HttpError(401))
    with primary, FakeProvider(demanding) as backup:
        models = primary.model("anthropic"), backup.model("openai")
        async with world.serve(helper(models[0], fallback_model=models[1], tools=[pay])) as client:
            assert await ask(client, world) == ("Ok", ["with the earlier calls told as text"])
    told = '[You called pay with {"x": "9"}. Its result (success):]\n\ndid 9'
    assert (backup.requests[-1].texts()[-1], pay.runs) == (told, ["9"])


@every_api
@pytest.mark.parametrize("wording", ["Invalid schema for function 'ship'.", "Nope."])
async def test_a_refused_schema_is_simplified_and_still_enforced(world, api, wording):
    count = {"type": "integer", "exclusiveMinimum": 0}
    ship = Tool("ship", "Ship.", {"type": "object", "properties": {"count": count}})

    def serve(request):
        function = request.body["tools"][0].get("function", request.body["tools"][0])
        if count in function.get("parameters", function.get("input_schema"))["properties"].values():
            return HttpError(400, wording)
        assert json.dumps(count) in function["description"]
        return "Ok" if request.results else Answer(calls=[Call("ship", {"count": 0})])

    with FakeProvider(serve) as server:
        async with world.serve(helper(server.model(api), tools=[ship])) as client:
            assert await ask(client, world) == ("Ok", ["with simpler tool schemas"])
    assert "Invalid input for ship" in str(server.requests[-1].results)


async def test_two_causes_at_once_are_both_overcome(world):
    def serve(request):
        if "iVBOR" in wire(request):
            return HttpError(400, "Could not read the image.")
        return HttpError(400, "Bad signature.") if "Old plan" in wire(request) else "Ok"

    with FakeProvider(Answer("One", thinking="Old plan"), serve) as server:
        async with world.serve(helper(server.model("anthropic"))) as client:
            answers = [await ask(client, world, text) for text in ("Hi", [png(9, 9)], "More")]
    assert [(text, len(changes)) for text, changes in answers] == [("One", 0), ("Ok", 2), ("Ok", 0)]


async def test_text_that_a_provider_will_never_take_fails_one_reply_only(world):
    with FakeProvider(refusing("forbidden", error=HttpError(400, "Inspection failed."))) as server:
        async with world.serve(helper(server.model("openai"))) as client:
            await ask(client, world, "Hello")
            with pytest.raises(ReplyFailed, match="Inspection failed"):
                await ask(client, world, "Something forbidden")
            assert (await ask(client, world, "Sorry"))[0] == "Ok"
            assert await ask(client, world, "Thanks") == ("Ok", [])
            assert "forbidden" in (await client.history(world.session))[2].text
    assert server.requests[-1].texts()[1:] == ["Sorry", "Thanks"]


@every_api
async def test_a_refusal_that_nothing_cures_is_reported_and_changes_nothing(world, api):
    images, is_broken = [png(100, 100 * n) for n in range(1, 7)], False

    def serve(request):
        if is_broken:
            return HttpError(400, "Other." if "summary" in request.tools else "The real cause.")
        return Answer("Ok", thinking="A plan")

    with FakeProvider(serve) as server:
        async with world.serve(helper(server.model(api))) as client:
            await ask(client, world, ["Remember 42.", images[0]])
            is_broken = True
            with pytest.raises(ReplyFailed, match="The real cause"):
                await ask(client, world, images[1:])
            refused, is_broken = len(server.requests) - 1, False
            assert await ask(client, world) == ("Ok", [])

    last = wire(server.requests[-1])
    assert refused <= 16
    assert all(
        part in last for part in ("Remember 42.", "A plan", *(i.source.data for i in images))
    )


async def test_an_unexplained_refusal_goes_to_the_fallback_before_anything_is_compressed(world):
    with FakeProvider("One", HttpError(400)) as primary, FakeProvider("Two") as backup:
        agent = helper(primary.model("openai"), fallback_model=backup.model("anthropic"))
        async with world.serve(agent) as client:
            texts = ["a" * 2000, "b"]
            assert [(await ask(client, world, text))[0] for text in texts] == ["One", "Two"]
    assert backup.requests[0].texts() == texts


@pytest.mark.parametrize("status", [403, 404, 500])
async def test_an_attachment_that_gets_another_status_fails_one_reply_only(world, status):
    with FakeProvider(refusing("iVBOR", error=HttpError(status))) as server:
        async with world.serve(helper(server.model("openai"), max_retries=1)) as client:
            with pytest.raises(ReplyFailed, match=str(status)):
                await ask(client, world, [png(9, 9, "a.png")])
            assert await ask(client, world) == ("Ok", ["without the attachment a.png"])
            assert await ask(client, world) == ("Ok", [])


async def test_a_blame_that_misleads_is_only_tried_first(world):
    error = HttpError(422, 'Unprocessable: {"tools": [{"input_schema": {}}]}')
    with FakeProvider(refusing("iVBOR", error=error)) as server:
        async with world.serve(helper(server.model("anthropic"), tools=[recorder()])) as client:
            assert (await ask(client, world, [png(9, 9)]))[0] == "Ok"
            assert await ask(client, world) == ("Ok", [])
    assert server.requests[-1].body["tools"] == server.requests[0].body["tools"]


async def test_moderation_costs_only_the_refused_message_or_result(world):
    fetch = tool(lambda: "a forbidden page", name="fetch", read_only=True)
    moderated = refusing("forbidden", error=HttpError(400, "Filtered.", "content_filter"))
    with FakeProvider(Answer(calls=[Call("fetch")]), moderated) as server:
        async with world.serve(helper(server.model("openai"), tools=[fetch])) as client:
            assert (await ask(client, world, order := "My order is 4711. " * 99))[0] == "Ok"
            with pytest.raises(ReplyFailed, match="Filtered"):
                await ask(client, world, "Something forbidden")
            assert (await ask(client, world, "Sorry"))[0] == "Ok"
    [first, refused, last] = server.requests[-1].texts()
    assert (first, "provider refused it" in refused, last) == (order, True, "Sorry")


async def test_one_passing_refusal_does_not_hide_an_image_that_was_taken(world):
    with FakeProvider("One", HttpError(400, "Provider returned error"), "Two") as server:
        async with world.serve(helper(server.model("openai"))) as client:
            await ask(client, world, [png(9, 9)])
            assert await ask(client, world) == ("Two", ["as it was"])
    assert "iVBOR" in wire(server.requests[-1])
