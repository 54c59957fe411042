"""All that differs between SQLite and PostgreSQL: URLs, connections, locks and faults."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from perdure_protocol.errors import Unavailable
from perdure_store import sql_tables
from perdure_store.forks import gate
from perdure_store.sqlite_file import SqliteFile

LOCK_WAIT_S = 10.0
# Once a wait has failed, each call would wait as long again, and all the others behind it.
_LOCK_WAIT_WHILE_LOCKED_S = 0.1
_STAYS_LOCKED_S = 60.0
_POSTGRES_LOCKED = "55P03"

_ADVISORY_LOCK = int.from_bytes(b"perdure")
_POSTGRES_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
# A server that has gone quiet should be an error in seconds, not after TCP's quarter of an hour.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}


class Database:
    """Transactions on a database whose schema is up to date. Its faults become `Unavailable`."""

    def __init__(self, url: str, *, connections: int) -> None:
        self._is_sqlite = url.startswith("sqlite:")
        self._file: SqliteFile | None = None
        if self._is_sqlite:
            self._engine = _sqlite_engine(url, connections)
            self._file = SqliteFile(url.removeprefix("sqlite:///"))
            self.name = url
        else:
            parsed = _parse_postgres(url)
            self._engine = _postgres_engine(parsed, connections)
            self.name = parsed.set(drivername="postgresql", query={}).render_as_string()
        self._migrated = False
        self._locked_until = 0.0
        self._pooled_for = 0
        """The count of replacements at which the pool's connections were opened."""
        gate.get().close_before_fork(self._engine.pool)

    def replacements(self) -> int:
        """A count that rises whenever a SQLite store's file is deleted or replaced."""
        return self._file.changes() if self._file else 0

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._connect() as connection:
            self._limit_waits(connection)
            yield connection

    @contextmanager
    def writing(self, *, alone: bool = False) -> Iterator[Connection]:
        """A write transaction. With `alone`, no other write transaction overlaps it."""
        with self._connect() as connection:
            self._lock(connection, alone=alone)
            yield connection
            connection.commit()
        self._locked_until = 0.0

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that can be told what to do on a conflict."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def scrub(self) -> None:
        """Empties SQLite's write-ahead log, where deleted rows would otherwise linger."""
        if self._is_sqlite:
            with self.reading() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    def close(self) -> None:
        self._engine.dispose()
        gate.get().close_before_fork(self._engine.pool)  # It is a new one.

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        replacements = self._follow_file()
        try:
            with self._engine.connect() as connection:
                if not self._migrated:
                    self._migrate(connection)
                yield connection
        except SQLAlchemyError as error:
            # The database may come back as another file, or as a backup with an older schema.
            self._migrated = False
            self.close()
            cause = error.orig if isinstance(error, DBAPIError) else error
            if _is_lock_timeout(cause):
                self._locked_until = time.monotonic() + _STAYS_LOCKED_S
                raise Unavailable(
                    f"The store at {self.name} is locked by another connection. End the "
                    "transaction or the process that holds the lock."
                ) from error
            first_line = str(cause).partition("\n")[0].rstrip(".")
            raise Unavailable(
                f"The store at {self.name} is unavailable: {first_line}. "
                "Bring that database back, or check PERDURE_STORE."
            ) from error
        if self.replacements() != replacements:
            raise Unavailable(f"The store at {self.name} was deleted or replaced while in use.")

    def _follow_file(self) -> int:
        """Drops the connections to a file that is no longer the store's."""
        if (replacements := self.replacements()) != self._pooled_for:
            self.close()
            self._migrated, self._pooled_for = False, replacements
        if self._file is not None:
            self._file.require_present()
        return replacements

    def _limit_waits(self, connection: Connection) -> None:
        """Bounds how long the coming transaction waits for a lock."""
        locked = time.monotonic() < self._locked_until
        wait_ms = round(1000 * (_LOCK_WAIT_WHILE_LOCKED_S if locked else LOCK_WAIT_S))
        setting = "PRAGMA busy_timeout" if self._is_sqlite else "SET LOCAL lock_timeout"
        connection.exec_driver_sql(f"{setting} = {wait_ms}")

    def _migrate(self, connection: Connection) -> None:
        self._limit_waits(connection)
        if sql_tables.stored_version(connection) < sql_tables.latest_version():
            connection.rollback()
            self._lock(connection, alone=True)
            sql_tables.migrate(connection)
        connection.commit()
        self._migrated = True
        if self._file is not None:
            self._file.opened()

    def _lock(self, connection: Connection, *, alone: bool) -> None:
        self._limit_waits(connection)
        if self._is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            lock = func.pg_advisory_xact_lock if alone else func.pg_advisory_xact_lock_shared
            connection.execute(select(lock(_ADVISORY_LOCK)))


def _is_lock_timeout(cause: BaseException | None) -> bool:
    if isinstance(cause, sqlite3.Error):
        return getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    return getattr(cause, "sqlstate", None) == _POSTGRES_LOCKED


def _sqlite_engine(url: str, connections: int) -> Engine:
    # The path is taken as it is written, since a folder's name may hold a `?` or a `%`.
    path = url.removeprefix("sqlite:///")
    if path in (url, "", ":memory:"):
        raise Unavailable("A SQLite store needs a file. Set PERDURE_STORE to sqlite:///path.db.")
    engine = create_engine(
        URL.create("sqlite", database=path),
        pool_size=connections,
        hide_parameters=True,
        connect_args={"timeout": LOCK_WAIT_S, "isolation_level": None},
    )
    event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA secure_delete = ON")
    # When two connections switch a new file to WAL, SQLite fails one of them without waiting.
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _parse_postgres(url: str) -> URL:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    # With a stray `@`, a part of the password would be taken for the host, and shown as such.
    credentials = url.rpartition("@")[0]
    if not parsed or parsed.drivername not in _POSTGRES_SCHEMES or set("@?") & set(credentials):
        raise Unavailable(
            "The store's URL is not understood. Set PERDURE_STORE to sqlite:///path.db or "
            "postgresql://user:password@host/database, with special characters percent-encoded."
        )
    return parsed


def _postgres_engine(url: URL, connections: int) -> Engine:
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query}),
            pool_size=connections,
            pool_pre_ping=True,
            hide_parameters=True,
            # A writer must see what was committed while it waited for its lock.
            isolation_level="READ COMMITTED",
        )
    except ImportError as error:
        raise Unavailable(
            "A PostgreSQL store needs its driver. Run `pip install 'perdure[postgres]'`."
        ) from error
