"""Statements that every step runs: compiled once by SQLAlchemy, then given straight to the driver.

For statements this small, SQLAlchemy's own execution costs several times the database's.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BindParameter, Connection, Dialect, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import ClauseElement
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, NullType, String, Text

from perdure.store.keys import seam
from perdure.store.schema.columns import Content, Digest, Forms, Name, Tokens, among, vault_of

Parameters = Mapping[str, Any]
_PLAIN_TYPES = (
    Text,
    String,
    Integer,
    BigInteger,
    Double,
    NullType,
    Content,
    Digest,
    Name,
    Tokens,
    Forms,
)


class _Compiled(NamedTuple):
    sql: str
    bind: Callable[[Parameters], Any]
    opened: Callable[[Sequence[Any]], Any] | None
    """Decrypts a row, if it needs that."""


class Prepared:
    """An insert or an update sets the columns that its parameters name. Rows are plain tuples."""

    def __init__(self, statement: ClauseElement) -> None:
        self._statement: Any = statement
        self._serial = seam.serial_of(statement)
        self._compiled: dict[tuple[object, ...], _Compiled] = {}

    def run(self, connection: Connection, rows: Sequence[Parameters]) -> int:
        """Returns how many rows it changed."""
        if not rows:
            return 0
        dialect = connection.dialect
        if self._serial and vault_of(dialect) and self._serial not in rows[0]:
            rows = seam.with_ids(connection, self._statement.table, rows)
        sql, bind, _ = self._for(dialect, rows[0])
        cursor = driver_of(connection).cursor()
        if len(rows) == 1:
            cursor.execute(sql, bind(rows[0]))
        else:
            cursor.executemany(sql, map(bind, rows))
        return int(cursor.rowcount)

    def rows(self, connection: Connection, **parameters: Any) -> list[Any]:
        dialect = connection.dialect
        if self._serial and vault_of(dialect) and self._serial not in parameters:
            [parameters] = seam.with_ids(connection, self._statement.table, [parameters])
        sql, bind, opened = self._for(dialect, parameters)
        rows: list[Any] = driver_of(connection).execute(sql, bind(parameters)).fetchall()
        return list(map(opened, rows)) if opened else rows

    def value(self, connection: Connection, **parameters: Any) -> Any:
        rows = self.rows(connection, **parameters)
        return rows[0][0] if rows else None

    def _for(self, dialect: Dialect, sample: Parameters) -> _Compiled:
        """What is compiled for a store with keys is kept with those keys, and goes with them."""
        vault = vault_of(dialect)
        known = vault.statements if vault else self._compiled
        if (key := (self if vault else dialect.name, *sample)) not in known:
            known[key] = _compile(self._statement, dialect, list(sample))
        return known[key]


def _compile(statement: ClauseElement, dialect: Dialect, names: list[str]) -> _Compiled:
    compiled: Any = statement.compile(dialect=dialect, column_keys=names)
    _check_plain(compiled)
    constants = {name: v for name, v in compiled.params.items() if v is not None}
    order = compiled.positiontup

    def bind(parameters: Parameters) -> Any:
        values = {**constants, **parameters}
        return [values[name] for name in order] if order else values

    if not vault_of(dialect):
        return _Compiled(str(compiled), bind, None)
    seal = compiled.seal
    forms = {
        name: one.type.bind_processor(dialect)
        for one, name in compiled.bind_names.items()
        if isinstance(one.type, Forms)
    }
    readers = [
        (at, column.type.result_processor(dialect, None))
        for at, column in enumerate(getattr(statement, "exported_columns", ()))
        if isinstance(column.type, Content)
    ]

    def bind_sealed(parameters: Parameters) -> Any:
        values = {**constants, **parameters}
        if seal:
            seal(values)
        for name, convert in forms.items():
            values[name] = convert(values[name])  # type: ignore[misc]
        return [values[name] for name in order] if order else values

    def opened(row: Sequence[Any]) -> Any:
        values = list(row)
        for at, read in readers:
            values[at] = read(values[at])  # type: ignore[misc]
        return tuple(values)

    is_plain = not (forms or seal)
    return _Compiled(str(compiled), bind if is_plain else bind_sealed, opened if readers else None)


def _check_plain(compiled: Any) -> None:
    """Refuse a statement that needs SQLAlchemy to convert a value or to fill one in."""
    statement, dialect = compiled.statement, compiled.dialect
    filled_in = [*compiled.insert_prefetch, *compiled.update_prefetch]
    typed = [*compiled.binds.values(), *getattr(statement, "selected_columns", ())]
    # A driver takes a bool as it is, but SQLite gives it back as an int.
    converted = [
        item
        for item in typed
        if type(item.type) not in _PLAIN_TYPES
        and not (isinstance(item.type, Boolean) and isinstance(item, BindParameter))
    ]
    if unfit := [*filled_in, *converted]:
        raise TypeError(
            f"{unfit[0].key} has a default or a type that Prepared would bypass on {dialect.name}. "
            "Run this statement with Transaction.execute."
        )


class IsAmong(FunctionElement[Any]):
    """`IsAmong(column, parameter)`: an IN whose text does not depend on how many values it has."""

    inherit_cache = True

    @staticmethod
    def pack(values: Iterable[str]) -> str:
        """Encode the values as the one parameter that `IsAmong` takes."""
        return json.dumps(list(values), ensure_ascii=False)

    @classmethod
    def these(cls, column: ClauseElement, values: Iterable[str]) -> "IsAmong":
        """Build the condition with its values bound, for a statement that is not `Prepared`."""
        return cls(column, cls.pack(values))


@compiles(IsAmong)
def _compile_is_among(element: IsAmong, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return among(column, values, compiler.dialect)


def insert_for(dialect: str, table: Table) -> postgresql.Insert | sqlite.Insert:
    """The database's own kind of insert, which can say what to do on a conflict."""
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


def driver_of(connection: Connection) -> Any:
    return connection.connection.driver_connection
