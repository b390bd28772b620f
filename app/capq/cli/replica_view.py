"""A pool's replicas and their engines, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import OverflowMethod
from rich.table import Table
from rich.text import Text

from capq.cli.device_view import resting_phase
from capq.cli.views import WIDE, Shortened, figure, hits, seconds, shared_length, table
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import LOST_STATES
from capq.v1 import broker_pb2 as pb

BAR_WIDTH = 10

_STATE_STYLES = {ReplicaState.UP: "green"} | dict.fromkeys(LOST_STATES, "red")


def replica_table(replicas: Sequence[pb.ReplicaStatus], width: int, *, truncate: bool) -> Table:
    has_zones, is_wide = any(each.zone for each in replicas), width >= WIDE
    rows = table(numbers_from=None)
    overflow: OverflowMethod = "ellipsis" if truncate else "fold"
    rows.add_column("Replica", overflow=overflow)
    if has_zones:
        rows.add_column("Zone", no_wrap=True)
    has_roles, has_devices = any(each.role for each in replicas), any(e.turn.device for e in replicas)
    for name in (*["Device"] * has_devices, *["Role"] * has_roles, "State", "Slots"):
        rows.add_column(name, no_wrap=True)
    for name in ("Prefill", "1st token", "Hits"):
        rows.add_column(name, justify="right", no_wrap=True)
    if is_wide:
        rows.add_column("Models, or trouble", overflow=overflow)
    common = shared_length([each.url for each in replicas])
    for replica in replicas:
        recent = replica.recent
        name = replica.url if is_wide else replica.url.removeprefix("http://")
        differs_at = len(name) - len(replica.url) + common
        rows.add_row(
            Shortened(name, differs_at) if truncate else name,
            *([_last_part(replica.zone, 20 if is_wide else 8)] if has_zones else []),
            *([_last_part(replica.turn.device or "-", 20 if is_wide else 8)] if has_devices else []),
            *([replica.role or "both"] if has_roles else []),
            _state(replica),
            _slots(replica, BAR_WIDTH if is_wide else BAR_WIDTH // 2),
            _prefill(replica),
            seconds(recent.first_token_mean_s) if recent.first_tokens else "-",
            hits(recent),
            *([Text(_notes(replica), no_wrap=truncate)] if is_wide else []),
        )
    return rows


def engine_table(replicas: Sequence[pb.ReplicaStatus], width: int) -> Table:
    """Shows what each engine tells of itself, and where the figures of the replicas' table come from."""
    is_wide = width >= WIDE
    titles = ["Replica", "Engine", "Capacity is", "Running", "Waiting", "KV"]
    titles += ["Preempted", "Context", "Hits from", "Read"] * is_wide
    rows = table(*titles, numbers_from=None)
    rows.columns[0].overflow = "fold"
    for replica in replicas:
        load = replica.load
        told = {field.name: value for field, value in load.ListFields()}
        loaded = f"; loaded: {model_names(load.loaded_models)}" if load.loaded_models else ""
        cells = (
            replica.url if is_wide else replica.url.removeprefix("http://"),
            replica.engine,
            replica.capacity_source,
            figure(told.get("running")),
            figure(told.get("waiting")) + (f" +{load.deferred:,} deferred" if load.deferred else ""),
            figure(told.get("kv_use"), ".0%"),
            figure(told.get("preemptions")),
            figure(replica.context_length or None),
            replica.cache_source or "-",
            f"{load.source}, {seconds(load.age_s)} ago{loaded}" if load.source else "-",
        )
        rows.add_row(*cells[: len(titles)])
    return rows


def model_names(models: Sequence[str]) -> str:
    """Names the first two models, and counts the rest."""
    # llama.cpp names a model by its file's whole path.
    names = list(dict.fromkeys(each.rpartition("/")[2] if each.count("/") > 1 else each for each in models))
    return ", ".join([*names[:2], *([f"{len(names) - 2} more"] if len(names) > 2 else [])])


def _state(replica: pb.ReplicaStatus) -> Text:
    if replica.HasField("lag") and ReplicaState(replica.state) is ReplicaState.UP:
        return Text("slow", style="yellow")
    if phase := resting_phase(replica):
        return Text(phase, style="dim" if phase == "asleep" else "cyan")
    state = ReplicaState(replica.state)
    return Text(state.name.lower(), style=_STATE_STYLES.get(state, "yellow"))


def _slots(replica: pb.ReplicaStatus, max_width: int) -> Text:
    if resting_phase(replica) and not (replica.in_flight or replica.batch_in_flight):
        return Text("-", style="dim")
    width = min(max_width, replica.capacity)
    used = min(width, -(-replica.in_flight * width // max(1, replica.capacity)))
    lent = min(width - used, -(-replica.batch_in_flight * width // max(1, replica.capacity)))
    bar = ("█" * used, "cyan"), ("▒" * lent, "magenta"), ("░" * (width - used - lent), "dim")
    batch = f" +{replica.batch_in_flight}" if replica.batch_in_flight else ""
    return Text.assemble(*bar, f" {replica.in_flight}/{replica.capacity}", (batch, "magenta"))


def _last_part(name: str, max_width: int) -> str:
    """Shortens a name from the left, since zones and devices differ at the end."""
    return name if len(name) <= max_width else f"…{name[1 - max_width :]}"


def _prefill(replica: pb.ReplicaStatus) -> str:
    if replica.pending_prefill_s:
        return seconds(replica.pending_prefill_s)
    return f"{replica.pending_prefill_tokens:,} tok" if replica.pending_prefill_tokens else "-"


def _notes(replica: pb.ReplicaStatus) -> str:
    if replica.detail:
        return replica.detail
    if replica.ejected_models:
        return f"ejected here: {model_names(replica.ejected_models)}"
    if 0 < replica.limit < replica.capacity:
        return f"held to {replica.limit} for now"
    return ": ".join(filter(None, [replica.engine, model_names(replica.models)]))
