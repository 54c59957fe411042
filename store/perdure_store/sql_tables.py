"""The store's tables, and the steps that bring an older database up to them."""

from collections.abc import Callable

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    inspect,
    select,
)

from perdure_protocol.errors import Unavailable

UPGRADES: list[Callable[[Connection], None]] = []
"""Schema upgrades: the first takes version 1 to 2, and so on. Add one for each change below."""

metadata = MetaData()

# SQLite numbers rows by itself only where the key's type is spelled INTEGER.
_Id = BigInteger().with_variant(Integer, "sqlite")

versions = Table("perdure_schema", metadata, Column("version", Integer, nullable=False))

# Times are seconds since the epoch.
owners = Table(
    "perdure_owners",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("written_at", Double, nullable=False),
)

# A value is either `data`, or the name of an `object` in the bucket.
values = Table(
    "perdure_values",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("address", Text, nullable=False, unique=True),
    Column("object", Text, index=True),
    Column("data", LargeBinary),
)

claims = Table(
    "perdure_claims",
    metadata,
    Column("owner_id", _Id, primary_key=True),
    Column("value_id", _Id, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

# Every object is listed before its upload begins, so that no crash leaves one behind for good.
objects = Table(
    "perdure_objects",
    metadata,
    Column("name", Text, primary_key=True),
    Column("spare_until", Double, nullable=False),
)

# Keys are bytes, so that a prefix is a range of the index under any collation.
records = Table(
    "perdure_records",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("expires_at", Double, index=True),
    Column("data", LargeBinary, nullable=False),
)

feeds = Table(
    "perdure_feeds",
    metadata,
    Column("owner_id", _Id, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)


def latest_version() -> int:
    return len(UPGRADES) + 1


def stored_version(connection: Connection) -> int:
    """The database's version, which is 0 while it is empty. A newer one is refused."""
    if not inspect(connection).has_table(versions.name):
        return 0
    version: int = connection.execute(select(versions.c.version)).scalar_one()
    if version > latest_version():
        raise Unavailable(
            f"The store's schema is at version {version}, and this Perdure knows up to version "
            f"{latest_version()}. Upgrade Perdure here."
        )
    return version


def migrate(connection: Connection) -> None:
    """Creates or upgrades the schema, in a transaction that shuts out all other writers."""
    version = stored_version(connection)
    if version == 0:
        metadata.create_all(connection)
    else:
        for upgrade in UPGRADES[version - 1 :]:
            upgrade(connection)
    connection.execute(versions.delete())
    connection.execute(versions.insert().values(version=latest_version()))
