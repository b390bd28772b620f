"""The first format. It is frozen, and the tests check that the steps from here lead to tables.py."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    def numbers(names: str, *, index: bool = False) -> list[Column[int]]:
        return [Column(name, BigInteger, nullable=False, index=index) for name in names.split()]

    def texts(names: str, *, is_key: bool = False) -> list[Column[str]]:
        return [Column(name, Text, nullable=False, primary_key=is_key) for name in names.split()]

    bytewise = Text().with_variant(Text(collation="C"), "postgresql")
    op.create_table(
        "capq_state", Column("id", Integer, primary_key=True, autoincrement=False), *numbers("roster_changes")
    )
    op.execute("INSERT INTO capq_state VALUES (1, 0)")
    op.create_table(
        "capq_usage",
        Column("period", bytewise, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        *[Column(name, bytewise, primary_key=True) for name in ("tenant", "key", "model", "pool")],
        *numbers("requests prompt_tokens cached_tokens output_tokens estimated_requests"),
        Column("spend", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "capq_marks", *texts("session", is_key=True), *numbers("serial"), *numbers("written_at", index=True)
    )
    op.create_table(
        "capq_tenants", *texts("name", is_key=True), Column("settings", Text), *numbers("change", index=True)
    )
    op.create_table(
        "capq_keys",
        *texts("id", is_key=True),
        Column("hash", Text, nullable=False, unique=True),
        Column("shard", Integer, nullable=False, index=True),
        Column("tenant", Text, nullable=False, index=True),
        *texts("label"),
        *numbers("created_at expires_at revoked_at last_used_at"),
        *numbers("change", index=True),
    )
    op.create_table(
        "capq_pins", *texts("key", is_key=True), *texts("replica tenant"), *numbers("written_at", index=True)
    )
    op.create_table("capq_replicas", *texts("url", is_key=True), *numbers("learned_slots written_at"))
