"""The one place where statements meet the keys. A store without keys has none of this.

Each value is encrypted for its place: its column, and its row's `place_of`. A statement that reads
a value has the database put that place before it (see schema/columns.py). For one that writes, the
place is found among its own values, or among the equalities of its WHERE. So no other module knows
of keys, and a statement that cannot be bound to a place raises, rather than write clear text.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import sqlalchemy
from sqlalchemy import (
    BinaryExpression,
    BindParameter,
    BooleanClauseList,
    Column,
    Connection,
    Engine,
    Insert,
    Table,
    TableClause,
    Update,
    event,
)
from sqlalchemy.sql import operators

from perdure.store.schema.columns import (
    Content,
    Digest,
    Name,
    Tokens,
    content_of,
    place_of,
    spell_place,
)

if TYPE_CHECKING:
    from perdure.store.keys.vault import Vault

Values = dict[str, Any]
Sealer = Callable[[Values], Values]


def install(engine: Engine, vault: "Vault") -> None:
    dialect: Any = engine.dialect

    class Sealing(dialect.statement_compiler):  # type: ignore[misc]
        @cached_property
        def seal(self) -> Sealer | None:
            return _sealer(self, vault)

        def construct_params(self, *given: Any, **options: Any) -> Any:
            values = super().construct_params(*given, **options)
            return self.seal(values) if self.seal and options.get("_check", True) else values

    @event.listens_for(engine, "before_execute", retval=True)
    def number(connection: Connection, statement: Any, many: Any, one: Any, _: Any) -> Any:
        if (serial := serial_of(statement)) is None or serial in (many[0] if many else one):
            return statement, many, one
        rows = with_ids(connection, statement.table, many or [one])
        return (statement, rows, {}) if many else (statement, [], rows[0])

    engine.clear_compiled_cache()
    dialect.vault, dialect.statement_compiler = vault, Sealing


@cache
def as_stored(table: Table) -> TableClause:
    """The table with no marks on its columns, so that values pass as they are."""
    return sqlalchemy.table(table.name, *(sqlalchemy.column(one.name) for one in table.c))


def serial_of(statement: Any) -> str | None:
    """The id to which an insert's content is bound, if the database would choose it afterwards."""
    if not (isinstance(statement, Insert) and isinstance(table := statement.table, Table)):
        return None
    serial = table.autoincrement_column
    return serial.name if serial is not None and content_of(table) else None


def with_ids(connection: Connection, table: Table, rows: Sequence[Any]) -> list[Values]:
    name, query = _next_ids(connection.dialect.name, table)
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "postgresql":
        ids: Sequence[int] = sorted(id for (id,) in driver.execute(query, [len(rows)]))
    else:  # there is one writer at a time
        [(first,)] = driver.execute(query)
        ids = range(first, first + len(rows))
    return [{**row, name: id} for row, id in zip(rows, ids, strict=True)]


@cache
def _next_ids(dialect: str, table: Table) -> tuple[str, str]:
    assert table.autoincrement_column is not None
    name = table.autoincrement_column.name
    if dialect == "postgresql":
        sequence = f"pg_get_serial_sequence('{table.name}', '{name}')"
        return name, f"SELECT nextval({sequence}) FROM generate_series(1, %s)"
    used = f"SELECT seq FROM sqlite_sequence WHERE name = '{table.name}'"
    return name, f"SELECT max(ifnull(max({name}), 0), ifnull(({used}), 0)) + 1 FROM {table.name}"


def _sealer(compiled: Any, vault: "Vault") -> Sealer | None:
    """What encrypts a compiled statement's parameters in place, if any of them needs that."""
    statement = compiled.statement
    if not (isinstance(statement, Insert | Update) and isinstance(table := statement.table, Table)):
        return None
    written = [column for column in table.c if column.name in compiled.binds]
    sources = dict(_equalities(compiled, getattr(statement, "whereclause", None)))
    sources |= {column.name: column.name for column in written}
    place = place_of(table)
    keyed = [
        (column.name, vault.seal_name if isinstance(column.type, Name) else vault.digest)
        for column in written
        if isinstance(column.type, Name | Digest) and not isinstance(column.type, Tokens)
    ]
    content = [column.name for column in written if type(column.type) is Content]
    _check_nothing_moves(statement, table, {column.name for column in written})

    unknown = [one for one in place if one not in sources]

    def seal(values: Values) -> Values:
        for name, convert in keyed:
            if values[name] is not None:
                values[name] = convert(values[name])
        for name in content:
            if values[name] is not None:
                if unknown:
                    raise TypeError(
                        f"{table.name}.{name} is bound to {unknown[0]}, which this statement does "
                        "not give. Name that with = in its WHERE, or use Transaction.rewrite."
                    )
                parts = [values[sources[one]] for one in place]
                values[name] = vault.seal(values[name], spell_place(table.name, name, parts))
        return values

    return seal if keyed or content else None


def _check_nothing_moves(statement: Insert | Update, table: Table, written: set[str]) -> None:
    bound = {column.name for column in content_of(table) if type(column.type) is Content}
    if isinstance(statement, Insert):
        moves = statement.select is not None
    else:
        moves = not written.isdisjoint(place_of(table)) and not bound <= written
    if bound and moves:
        raise TypeError(
            f"This statement would move content of {table.name} to where it cannot be decrypted. "
            "Read it and write it again, as Transaction.rewrite does."
        )


def _equalities(compiled: Any, where: Any) -> Iterator[tuple[str, str]]:
    """Each column that a condition fixes, and the parameter that has its value."""
    if isinstance(where, BooleanClauseList) and where.operator is operators.and_:
        for clause in where.clauses:
            yield from _equalities(compiled, clause)
    elif (
        isinstance(where, BinaryExpression)
        and where.operator is operators.eq
        and isinstance(where.left, Column)
        and where.left.table is compiled.statement.table
        and isinstance(where.right, BindParameter)
    ):
        yield where.left.name, compiled.bind_names[where.right]
