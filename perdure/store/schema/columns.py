"""What the tables are made of. A column is `Content`, a `Digest`, or listed in readable.py.

On a connection that has no keys, these types are plain text. keys/seam.py is their other half.
"""

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    BigInteger,
    BindParameter,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Index,
    Integer,
    Label,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
    type_coerce,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import operators
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

if TYPE_CHECKING:
    from perdure.store.keys.vault import Vault

metadata = MetaData()
Serial = BigInteger().with_variant(Integer, "sqlite")


def vault_of(dialect: Dialect) -> "Vault | None":
    return getattr(dialect, "vault", None)


class Content(TypeDecorator[str]):
    """Text that may come from a user, a model or a tool. No query may look inside it."""

    impl = Text
    cache_ok = True

    def column_expression(self, column: ColumnElement[str]) -> ColumnElement[str]:
        return _WithPlace(column)

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any] | None:
        if (vault := vault_of(dialect)) is None:
            return None
        open = vault.open_name if isinstance(self, Name) else vault.open

        def opened(found: str | None) -> str | None:
            if found is None:
                return None
            place, _, stored = found.partition("|;")
            return open(stored, place)

        return opened


class _ByEveryForm(TypeDecorator.Comparator[str]):
    def operate(self, op: Any, *other: Any, **options: Any) -> Any:
        if op is operators.eq and isinstance(other[0], str | BindParameter):
            forms = Forms(is_name=isinstance(self.type, Name))
            return _HasForm(self.expr, type_coerce(other[0], forms)).as_comparison(1, 2)
        return super().operate(op, *other, **options)


class Name(Content):
    """Short content by which a row is found, with `==`."""

    cache_ok = True
    comparator_factory = _ByEveryForm


class Digest(TypeDecorator[str]):
    """A hash of content, by which rows are found. A plain one would let a guess be checked."""

    impl = Text
    cache_ok = True
    comparator_factory = _ByEveryForm


class Tokens(Digest):
    """The digests of many words, each of which the indexer keys by itself."""

    cache_ok = True


class Forms(TypeDecorator[str]):
    """A parameter that stands for each form that a name or a digest may have in a row."""

    impl = Text
    cache_ok = True

    def __init__(self, is_name: bool) -> None:
        super().__init__()
        self.is_name = is_name

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any] | None:
        if (vault := vault_of(dialect)) is None:
            return None
        forms = vault.forms_of_name if self.is_name else vault.forms_of_digest
        return lambda value: json.dumps(forms(value), ensure_ascii=False)


def content_of(table: Table) -> list[Column[str]]:
    return [column for column in table.c if isinstance(column.type, Content)]


def place_of(table: Table) -> list[str]:
    """The columns to whose values a row's content is bound."""
    return [*(column.name for column in table.primary_key), *table.info.get("bound_to", ())]


def spell_place(table: str, column: str, values: Iterable[object]) -> str:
    """No two places are spelt alike, whatever their ids hold. `_with_place` does this in SQL."""
    return "|,".join([f"{table}.{column}", *[str(one).replace("|", "|_") for one in values]])


def among(column: str, values: str, dialect: Dialect) -> str:
    """The SQL for being one of the strings in a JSON array."""
    if dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    return f"{column} = ANY(ARRAY(SELECT json_array_elements_text(CAST({values} AS json))))"


class _HasForm(FunctionElement[Any]):
    inherit_cache = True


@compiles(_HasForm)
def _has_form(element: _HasForm, compiler: SQLCompiler, **options: Any) -> str:
    column, value = (compiler.process(clause, **options) for clause in element.clauses)
    dialect = compiler.dialect
    return among(column, value, dialect) if vault_of(dialect) else f"{column} = {value}"


class _WithPlace(FunctionElement[str]):
    inherit_cache = True

    def __init__(self, column: ColumnElement[str]) -> None:
        super().__init__(column)
        self.column, self.type = column, column.type


@compiles(_WithPlace)
def _with_place(element: Any, compiler: SQLCompiler, **options: Any) -> str:
    column = element.column
    while isinstance(column, Label):
        column = column.element
    value = compiler.process(column, **options)
    if vault_of(compiler.dialect) is None:
        return value
    origin = next(iter(column.base_columns))
    names = place_of(origin.table) if isinstance(origin, Column) else []
    parts = [column.table.corresponding_column(origin.table.c[name]) for name in names]
    if not parts or any(part is None for part in parts):
        raise TypeError(f"{column} cannot be decrypted here. Select it plainly, with its place.")
    spelt = (f"replace(CAST({compiler.process(p, **options)} AS TEXT), '|', '|_')" for p in parts)
    place = " || '|,' || ".join([f"'{origin.table.name}.{origin.name}'", *spelt])
    return f"{place} || '|;' || {value}"


def flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


def partial_index(name: str, first: str, *more: str, where: str = "") -> Index:
    """By default the index has the rows in which its first column is set."""
    condition = text(where or f"{first} IS NOT NULL")
    return Index(name, first, *more, sqlite_where=condition, postgresql_where=condition)
