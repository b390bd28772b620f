"""Batches and the requests of that class in the broker's status, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from capq.cli.plain_text import printable, rough_duration
from capq.cli.views import table
from capq.v1 import broker_pb2 as pb


def batch_table(batches: Sequence[pb.BatchStatus]) -> Table:
    """Gives each batch one line."""
    rows = table("Batch", "Tenant", "State", "Done", "Failed", "Ends in", numbers_from=3)
    for batch in batches:
        names = batch.id, batch.tenant or "-", batch.status.replace("_", " ")
        rows.add_row(
            *(Text(printable(each), no_wrap=True, overflow="ellipsis") for each in names),
            f"{batch.completed + batch.failed:,}/{batch.total:,}",
            f"{batch.failed:,}",
            rough_duration(batch.ends_in_s) if batch.HasField("ends_in_s") else "-",
        )
    for column in rows.columns[2:]:
        column.no_wrap = True
    return rows


def batch_lines(pool: pb.PoolStatus) -> list[Text]:
    """Gives a line about a pool's batch requests, if it has any."""
    if not (pool.batch_in_flight or pool.batch_waiting):
        return []
    counts = f"{pool.batch_in_flight:,} running, {pool.batch_waiting:,} waiting"
    text = f"  Batch requests: {counts}, {pool.batch_preemptions:,} preempted so far"
    return [Text(text, style="magenta", no_wrap=True, overflow="ellipsis")]
