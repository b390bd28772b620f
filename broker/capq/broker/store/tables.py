"""The format of the store. A change here needs a new version, with a step in migrations/versions/."""

from __future__ import annotations

from sqlalchemy import BigInteger, Column, Double, Integer, MetaData, String, Table, Text

VERSION = "1"

metadata = MetaData()

# Both databases then sort names alike, and PostgreSQL compares bytes, which is faster.
_NAME = Text().with_variant(Text(collation="C"), "postgresql")


def _number(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False)


def _text(name: str) -> Column[str]:
    return Column(name, Text, nullable=False)


# Alembic reads and writes it.
version = Table("capq_version", metadata, Column("version_num", String(32), primary_key=True))

# It has one row. Each transaction that writes updates it first, so those run one after another.
state = Table(
    "capq_state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    _number("roster_changes"),
)

# Each request is in three rows: its hour's, its day's and its month's. So a long report reads few rows, and
# folding only deletes.
usage = Table(
    "capq_usage",
    metadata,
    Column("period", _NAME, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    *(Column(name, _NAME, primary_key=True) for name in ("tenant", "key", "model", "pool")),
    *map(_number, ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests")),
    Column("spend", Double, nullable=False),
    sqlite_with_rowid=False,
)

# The last serial of each session whose report is in `usage`.
marks = Table(
    "capq_marks",
    metadata,
    Column("session", Text, primary_key=True),
    _number("serial"),
    Column("written_at", BigInteger, nullable=False, index=True),
)

# In these two, `change` is the value of `roster_changes` when the row last changed.
tenants = Table(
    "capq_tenants",
    metadata,
    Column("name", Text, primary_key=True),
    Column("settings", Text),  # JSON. It is null once the tenant is removed.
    Column("change", BigInteger, nullable=False, index=True),
)

keys = Table(
    "capq_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("shard", Integer, nullable=False, index=True),
    Column("tenant", Text, nullable=False, index=True),
    _text("label"),
    *map(_number, ("created_at", "expires_at", "revoked_at", "last_used_at")),
    Column("change", BigInteger, nullable=False, index=True),
)

pins = Table(
    "capq_pins",
    metadata,
    Column("key", Text, primary_key=True),  # In hex, since the databases have no unsigned integer.
    _text("replica"),
    _text("tenant"),
    Column("written_at", BigInteger, nullable=False, index=True),
)

replicas = Table(
    "capq_replicas",
    metadata,
    Column("url", Text, primary_key=True),
    _number("learned_slots"),
    _number("written_at"),
)
