"""The items of a response that are the provider's own work, and what that costs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from perdure.core.base_record import Json
from perdure.core.messages import DataBlock, DataSource, ProviderToolBlock, ResultState
from perdure.core.turns.chunks import Charge
from perdure.models.formatting.sanitising import portable_arguments
from perdure.models.http.response_reader import readable
from perdure.models.prices import Tariff, extract

IMAGE = "image_generation_call"
_OUTPUTS = ("output", "outputs", "result", "results", "tools", "error")
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "created_by", "caller")
# These cost only their tokens.
_FREE = ("mcp_call", "tool_search_call", "clock_call")
_FOR_THE_CLIENT = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
)
_USUAL_IMAGE_MODEL = "gpt-image-1"


def is_for_the_client(item: Json) -> bool:
    """Whether the provider waits for an answer to this item, though it is no function call."""
    is_local = item["type"] == "shell_call" and "container" not in str(item.get("environment"))
    return item["type"] in _FOR_THE_CLIENT or item.get("execution") == "client" or is_local


def is_output_of(item: Json, call: Json) -> bool:
    """Some tools have a second item, with their result."""
    kinds = (f"{call['type']}_output", f"{call['type'].removesuffix('_call')}_output")
    return item["type"] in kinds and item.get("call_id") == call.get("call_id")


def begun(item: Json, id: str) -> ProviderToolBlock:
    given = {name: value for name, value in item.items() if name not in _BOOKKEEPING + _OUTPUTS}
    name, arguments = item["type"].removesuffix("_call"), item.get("arguments", given)
    if item["type"] == "mcp_call":
        name = f"{item.get('server_label')}.{item.get('name')}"
    if isinstance(arguments, str):
        arguments = portable_arguments(arguments)[1]
    return ProviderToolBlock(id=id, name=name, input=readable(arguments or {}))


def ended(tool: ProviderToolBlock, item: Json) -> ProviderToolBlock:
    """The tool's block, with the result that this item has."""
    output = next((item[name] for name in _OUTPUTS if item.get(name)), None)
    if item["type"] == IMAGE:
        output = item.get("error")
    elif item["type"] == "code_interpreter_call":
        output = "\n".join(one["logs"] for one in output or () if one.get("logs"))
    has_failed = item.get("error") or item.get("status") in ("failed", "incomplete")
    state = ResultState.ERROR if has_failed else ResultState.SUCCESS
    return tool.but(output=readable(output), state=state)


def files_of(item: Json, id: str) -> Iterator[DataBlock]:
    if item["type"] == IMAGE and item.get("result"):
        form = item.get("output_format") or "png"
        media_type = "image/svg+xml" if form == "svg" else f"image/{form}"
        source = DataSource(media_type=media_type, data=item["result"])
        yield DataBlock(id=id, name=f"image-{id}.{form}", source=source)
    elif item["type"] == "code_interpreter_call":
        for at, output in enumerate(item.get("outputs") or ()):
            if output.get("url"):
                yield image_at(output["url"], f"{id}.{at}")


def image_at(url: str, id: str) -> DataBlock:
    header, is_inline, data = url.partition(";base64,")
    if is_inline and header.startswith("data:"):
        return DataBlock(id=id, source=DataSource(media_type=header[5:], data=data))
    return DataBlock(id=id, source=DataSource(media_type="image/png", url=url))


def billed_as(item: Json) -> str | None:
    """The name of the tool that this item is a use of, unless it is free."""
    kind: str = item["type"]
    if kind == "web_search_call":
        is_search = (item.get("action") or {}).get("type", "search") == "search"
        return "web_search" if is_search and item.get("status") != "failed" else None
    return kind.removesuffix("_call") if kind.endswith("_call") and kind not in _FREE else None


def billed_uses(items: Sequence[Json], response: Json) -> Counter[str]:
    uses = Counter(filter(None, map(billed_as, items)))
    if searches := (response.get("tool_usage") or {}).get("web_search"):
        uses["web_search"] = searches.get("num_requests") or 0
    return uses


def image_charge(tariff: Tariff, response: Json) -> Charge | None:
    """Images are made by another model, whose tokens the response counts apart, if at all."""
    usage = (response.get("tool_usage") or {}).get("image_gen") or {}
    if not usage.get("output_tokens"):
        return None
    tools = [tool for tool in response.get("tools") or () if tool["type"] == "image_generation"]
    model = (tools and tools[0].get("model")) or _USUAL_IMAGE_MODEL
    counts = {"output_image_tokens": usage["output_tokens"]} | extract(usage, "openai", "images")
    return tariff.for_model(model).charges(counts)[0]
