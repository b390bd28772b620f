"""The devices that replicas share, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from capq.cli.views import seconds, table
from capq.protocol.enums import ReplicaState
from capq.v1 import broker_pb2 as pb


def device_table(devices: Sequence[pb.DeviceStatus], *, truncate: bool) -> Table:
    rows = table("Device", "Held by", "Next", "Its turn in", "Asleep", "Wakes", numbers_from=3)
    for device in devices:
        names = device.name, device.holder_model or device.holder, device.next_model or device.next
        rows.add_row(
            *(_cell(each or "-", truncate=truncate) for each in names),
            seconds(device.next_in_s) if device.HasField("next_in_s") else "-",
            f"{device.asleep:,}/{device.replicas:,}",
            f"{device.wakes:,}",
        )
    for column in rows.columns[3:]:
        column.no_wrap = True
    return rows


def resting_phase(replica: pb.ReplicaStatus) -> str:
    """Gives the word to show in place of "up", for a replica whose turn it is not."""
    is_resting = replica.state == ReplicaState.UP.value and replica.turn.phase != "awake"
    return replica.turn.phase if is_resting else ""


def _cell(name: str, *, truncate: bool) -> Text:
    return Text(name.replace("\n", " "), no_wrap=truncate, overflow="ellipsis" if truncate else "fold")
