"""What the model gets to see of the value that a tool returns.

The tool has run by now. So nothing here raises: an error would invite the model to call it again.
"""

import dataclasses
import io
import json
import re
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

from perdure.core.media_types import media_type_of
from perdure.core.messages import Content, DataBlock, TextBlock
from perdure.core.records.limits import DEEPEST_JSON, Limits
from perdure.core.turns.chunks import ToolChunk
from perdure.tools.dataframes import unpack

_ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]{4,}")
_ELLIPSIS = re.compile(r"\.\.\.|…")
_QUOTED = re.compile(r"""'[^']*+'|"[^"]*+\"""")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_LONGEST_HEX = 64
# An iterator may never end. Each of its items counts as at least this many bytes of output.
_ITEM_BYTES = 64


def as_chunk(value: Any) -> ToolChunk:
    if isinstance(value, str):
        return ToolChunk(value)
    if isinstance(value, ToolChunk):
        if isinstance(value.output, str) or _are_blocks(value.output):
            return value
        return dataclasses.replace(value, output=as_chunk(value.output).output)
    if isinstance(value, TextBlock | DataBlock):
        return ToolChunk([value])
    if isinstance(value, list | tuple) and any(isinstance(v, TextBlock | DataBlock) for v in value):
        return ToolChunk([block for item in value for block in _blocks(item)])
    text, *attachments = blocks = _blocks(value)
    return ToolChunk(text.text if isinstance(text, TextBlock) and not attachments else blocks)


def as_json_data(value: Any) -> Any:
    """A value as JSON data, with a note in the place of whatever has no such form."""
    return _Conversion().convert(value)


def _are_blocks(output: Any) -> bool:
    return isinstance(output, list) and all(isinstance(b, TextBlock | DataBlock) for b in output)


def _blocks(value: Any) -> list[Content]:
    if isinstance(value, str | TextBlock | DataBlock):
        return [TextBlock(text=value) if isinstance(value, str) else value]
    conversion = _Conversion()
    data = conversion.convert(value)
    text = str(data) if isinstance(data, _Note) else json.dumps(data, ensure_ascii=False)
    if isinstance(data, _Note) and conversion.attachments:
        return list(conversion.attachments)
    if conversion.is_incomplete:
        text += (
            f"\n[The tool ran, and must not be repeated. It returned a value of type "
            f"{type(value).__name__}, which cannot be shown in full as text.]"
        )
    return [TextBlock(text=text), *conversion.attachments]


def _fields_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields, less what its author excluded or masked in pydantic's way."""
    fields = dataclasses.fields(value)
    if not any("Annotated" in str(f.type) or isinstance(f.default, FieldInfo) for f in fields):
        return {field.name: getattr(value, field.name) for field in fields}
    # In a list, since a dataclass takes no configuration from outside by itself.
    kind: Any = GenericAlias(list, type(value))
    adapter = TypeAdapter[Any](kind, config={"arbitrary_types_allowed": True})
    dumped: dict[str, Any] = adapter.dump_python([value], warnings=False)[0]
    return dumped


class _Note(str):
    """Stands in for a value."""


class _Conversion:
    def __init__(self) -> None:
        self.attachments: list[DataBlock] = []
        self.is_incomplete = False
        self._enclosing: set[int] = set()
        self._room = Limits().tool_output_bytes

    def convert(self, value: Any) -> Any:
        if isinstance(value, str):
            self._room -= len(value)
            return value
        if value is None or isinstance(value, float):
            return value
        if isinstance(value, int):  # `json` refuses to write thousands of digits
            return value if value.bit_length() < 10_000 else str(Decimal(value))
        kind = type(value).__name__
        if id(value) in self._enclosing or len(self._enclosing) > DEEPEST_JSON // 2:
            return self._omit(f"{kind} that contains itself, or is nested too deeply")
        self._enclosing.add(id(value))
        try:
            return self._convert(value)
        except Exception as error:
            return self._omit(f"{kind} that could not be read ({type(error).__name__})")
        finally:
            self._enclosing.remove(id(value))

    def _convert(self, value: Any) -> Any:
        match value:
            case DataBlock():
                return self._attach(value)
            case {"type": "data", "source": {"media_type": str()}}:  # one in a dumped model
                return self._attach(DataBlock.model_validate(value))
            case TextBlock() | UserString():
                return value.text if isinstance(value, TextBlock) else str(value)
            case bytes() | bytearray() | memoryview():
                return self._bytes(bytes(value))
            case Enum():
                return self.convert(value.value)
            case Mapping():
                return self._object(value.items())
            case tuple() | Sequence() if hasattr(value, "_fields"):  # also a row of SQLAlchemy's
                return self._object(zip(value._fields, value, strict=True))
            case Sequence() if hasattr(value, "keys"):  # a row, whose columns may share a name
                return self._object(zip(value.keys(), value, strict=True))
            case list() | tuple():
                return [self.convert(item) for item in value]
            case Set():
                return self._set(value)
            case io.TextIOBase() | io.BufferedIOBase() | io.RawIOBase():
                # One more than fits, so that the result is marked as cut off.
                return self.convert(value.read(max(self._room, 0) + 1))
            case Iterator():
                return self._drain(value)
        return self._convert_object(value)

    def _convert_object(self, value: Any) -> Any:
        if isinstance(value, BaseModel) or is_pydantic_dataclass(type(value)):
            return self.convert(self._dump(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.convert(_fields_of(value))
        if (unpacked := unpack(value)) is not value:
            return self.convert(unpacked)
        if isinstance(value, Sequence):
            return self._drain(value)
        with suppress(PydanticSerializationError):  # dates, decimals, UUIDs, paths and secrets
            return to_jsonable_python(value)
        has_str = any("__str__" in vars(base) for base in type(value).__mro__[:-1])
        # A repr is written for debugging, and may well leave things out.
        text = str(value)
        is_cut = not has_str and _ELLIPSIS.search(_QUOTED.sub("", text))
        is_whole = not (_ADDRESS.search(text) or is_cut)
        if has_str and is_whole:
            return text
        if hasattr(value, "keys") and hasattr(value, "__getitem__") and list(value.keys()):
            return self._object((key, value[key]) for key in list(value.keys()))
        if isinstance(value, Iterable):  # a page of results, say, whose repr has its cursor
            return {"value": text, "items": self._drain(value)} if is_whole else self._drain(value)
        return text if is_whole else self._omit(f"{type(value).__name__} with no text form")

    def _dump(self, model: Any) -> Any:
        try:
            return to_jsonable_python(model, fallback=self.convert)
        except (PydanticSerializationError, UnicodeError):  # it holds bytes that are not text
            return model.__pydantic_serializer__.to_python(model, by_alias=True)

    def _object(self, members: Iterable[tuple[Any, Any]]) -> Any:
        pairs = [(self.convert(key), self.convert(item)) for key, item in members]
        named = {
            key if isinstance(key, str) else json.dumps(key, ensure_ascii=False): item
            for key, item in pairs
        }
        return named if len(named) == len(pairs) else pairs  # or one key would hide another

    def _set(self, items: Set[Any]) -> list[Any]:
        converted = [self.convert(item) for item in items]
        if not hasattr(items, "mapping"):  # the view of a dict has an order of its own
            with suppress(TypeError):
                return sorted(converted)
        return converted

    def _drain(self, source: Iterable[Any]) -> list[Any]:
        items: list[Any] = []
        try:
            for item in source:
                if self._room <= 0:
                    return [*items, self._omit("cut off here, since there is too much")]
                self._room -= _ITEM_BYTES
                items.append(self.convert(item))
        except Exception as error:
            items.append(self._omit(f"the rest could not be read ({type(error).__name__})"))
        return items

    def _bytes(self, data: bytes) -> str:
        if media_type := media_type_of(data):
            return self._attach(DataBlock.from_bytes(data, media_type))
        with suppress(UnicodeDecodeError):
            if not _BINARY.search(data):
                return str(self.convert(data.decode()))
        digits = f", in hex {data.hex()}" if len(data) <= _LONGEST_HEX else ""
        return self._omit(f"{len(data)} bytes that are not text{digits}")

    def _attach(self, block: DataBlock) -> _Note:
        self.attachments.append(block)
        self._room -= len(block.source.data or "")
        return _Note(
            f"<attachment {len(self.attachments)}: {block.name or block.source.media_type}>"
        )

    def _omit(self, what: str) -> _Note:
        self.is_incomplete = True
        return _Note(f"<{what}>")
