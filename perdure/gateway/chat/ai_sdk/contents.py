"""A provider's tools, citations and generated files as the AI SDK's chunks."""

from collections.abc import Iterable, Iterator

from perdure.core.base_record import Json
from perdure.core.messages import Citation, DataBlock
from perdure.core.passages import name_of, source_key, sources_of, web_url
from perdure.gateway.access.inputs import digest
from perdure.gateway.chat.ai_sdk.values import value_of
from perdure.gateway.chat.contents import (
    ThreadText,
    ThreadTool,
    as_citation,
    harmless_type,
    without_nulls,
)


def tool_chunks(tool: ThreadTool) -> Iterator[Json]:
    """The part is dynamic, so a front end cannot take it for its own tool of the same name."""
    block = tool.block
    call = {"toolCallId": tool.id, "providerExecuted": True, "dynamic": True}
    given = {"toolName": block.name, "input": value_of(block.input)}
    metadata = without_nulls(toolMetadata=tool.metadata or None)
    yield {"type": "tool-input-available", **call, **given, **metadata}
    if tool.has_failed:
        yield {"type": "tool-output-error", **call, "errorText": tool.result}
    elif tool.has_ended:
        yield {"type": "tool-output-available", **call, "output": value_of(tool.result)}


def file_chunk(file: DataBlock) -> Json:
    if file.source.data is None:
        return _source_chunk(as_citation(file), file.id)
    media_type = harmless_type(file)
    return {
        "type": "file",
        "mediaType": media_type,
        "url": f"data:{media_type};base64,{file.source.data}",
        "providerMetadata": {
            "perdure": without_nulls(filename=file.name, mediaType=file.source.media_type)
        },
    }


def ending_chunks(texts: Iterable[ThreadText], *, is_old: bool) -> Iterator[Json]:
    """The end of each text of a turn, and then each of the turn's sources once."""
    every: list[Citation] = []
    turn_id = ""
    for text in texts:
        turn_id, cited = turn_id or text.id, text.citations
        every += cited
        spans = [] if is_old else [_citation(one, turn_id) for one in cited]
        end = {"type": f"{kind_of(text)}-end", "id": text.id}
        yield end | without_nulls(citations=spans or None)
    for first, *_ in sources_of(every).values():
        yield _source_chunk(first, _source_id(first, turn_id))


def kind_of(text: ThreadText) -> str:
    return "reasoning" if text.is_reasoning else "text"


def _source_id(cited: Citation, turn_id: str) -> str:
    return digest(turn_id, source_key(cited))


def _source(cited: Citation) -> tuple[str, Json]:
    if url := web_url(cited.url):
        return "url", without_nulls(url=url, title=cited.title)
    return "document", {"mediaType": "text/plain", "title": name_of(cited)}


def _source_chunk(cited: Citation, id: str) -> Json:
    kind, fields = _source(cited)
    return {"type": f"source-{kind}", "sourceId": id, **fields}


def _citation(cited: Citation, turn_id: str) -> Json:
    kind, fields = _source(cited)
    source = {"type": "source", "sourceType": kind, "id": _source_id(cited, turn_id), **fields}
    span = {"startIndex": cited.start, "endIndex": cited.end}
    return without_nulls(source=source, **span, citedText=cited.quote)
