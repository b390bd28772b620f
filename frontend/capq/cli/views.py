"""The broker's answers, laid out for a terminal."""

from __future__ import annotations

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from capq.protocol.messages import ReplicaState
from capq.v1 import broker_pb2 as pb

BAR_WIDTH = 10
PIPED_WIDTH = 200

_STATE_STYLES = {ReplicaState.UP: "green", ReplicaState.DOWN: "red", ReplicaState.EJECTED: "red"}


def console() -> Console:
    """Names are the users' text, so nothing in them counts as markup."""
    width = None if Console().is_terminal else PIPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def status(answer: pb.GetStatusResponse) -> RenderableType:
    parts: list[RenderableType] = []
    if answer.recovering:
        parts.append(
            Text("The broker has just started, and grants nothing for a few seconds.", style="yellow")
        )
    for pool in answer.pools:
        parts += [_pool_line(pool), _replica_table(pool)]
    if answer.tenants:
        parts += ["", _tenant_table(answer)]
    return Group(*parts or ["There are no pools. Add a replica with `capq replica add URL`."])


def explanation(answer: pb.ExplainResponse) -> RenderableType:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    prompt = f", with a prompt of about {answer.prompt_tokens:,} tokens" if answer.prompt_tokens else ""
    facts.add_row("Request", f"{answer.request_id} in pool {answer.pool}{prompt}")
    place = f", number {answer.place_in_queue} in the queue" if answer.place_in_queue else ""
    facts.add_row("State", answer.state + place)
    facts.add_row("Waited", ": ".join(filter(None, [seconds(answer.waited_s), answer.why_waited])))
    if answer.replica:
        facts.add_row("Replica", ": ".join(filter(None, [answer.replica, answer.why_there])))
    if not answer.candidates:
        return facts
    costs = table("Candidate", "Cached tokens", "Wait", "Own prefill", "Decode", "Cost", numbers_from=1)
    has_ranks = any(each.rank for each in answer.candidates)
    for each in answer.candidates:
        name = f"{each.replica} rank {each.rank}" if has_ranks else each.replica
        terms = (each.wait_s, each.prefill_s, each.decode_s, each.cost_s)
        costs.add_row(name, f"{each.cached_tokens:,}", *map(seconds, terms))
    return Group(facts, "", costs)


def _pool_line(pool: pb.PoolStatus) -> Text:
    line = Text.assemble(
        (f"Pool {pool.name}", "bold"), f"  {pool.in_flight} of {pool.capacity} slots in use, "
    )
    line.append(f"{pool.waiting} waiting", style="yellow" if pool.waiting else "")
    return line.append(f" (the longest for {seconds(pool.longest_wait_s)})" if pool.waiting else "")


def _replica_table(pool: pb.PoolStatus) -> Table:
    rows = table("Replica", "State", "In flight", "Cache hits", "Models, or trouble", numbers_from=None)
    for replica in pool.replicas:
        state = ReplicaState(replica.state)
        hits = f"{replica.cached_tokens / replica.prompt_tokens:.0%}" if replica.prompt_tokens else "-"
        style = _STATE_STYLES.get(state, "yellow")
        rows.add_row(
            replica.url, Text(state.name.lower(), style=style), _slots(replica), hits, _notes(replica)
        )
    return rows


def _tenant_table(answer: pb.GetStatusResponse) -> Table:
    columns = ("Weight", "In flight", "Waiting", "Over rate", "Requests", "Prompt", "Cached", "Output")
    rows = table("Tenant", "Model", *columns, numbers_from=2)
    for tenant in answer.tenants:
        now = [
            f"{tenant.weight:g}",
            *(f"{n:,}" for n in (tenant.in_flight, tenant.waiting, tenant.rate_limited)),
        ]
        name = tenant.name or "(unnamed)"
        for usage in tenant.usage or [pb.ModelUsage()]:
            totals = (usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
            rows.add_row(name, usage.model or "-", *now, *(f"{count:,}" for count in totals))
            name, now = "", [""] * len(now)
    return rows


def _slots(replica: pb.ReplicaStatus) -> Text:
    width = min(BAR_WIDTH, replica.capacity)
    used = min(width, -(-replica.in_flight * width // max(1, replica.capacity)))
    return Text.assemble(
        ("█" * used, "cyan"), ("░" * (width - used), "dim"), f" {replica.in_flight}/{replica.capacity}"
    )


def _notes(replica: pb.ReplicaStatus) -> str:
    if replica.detail:
        return replica.detail
    if 0 < replica.limit < replica.capacity:
        return f"held to {replica.limit} for now"
    more = [f"{len(replica.models) - 2} more"] if len(replica.models) > 2 else []
    return ": ".join(filter(None, [replica.engine, ", ".join([*map(_short, replica.models[:2]), *more])]))


def _short(model: str) -> str:
    """llama.cpp names a model by its file's whole path."""
    return model.rpartition("/")[2] if model.count("/") > 1 else model


def table(*columns: str, numbers_from: int | None) -> Table:
    rows = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for index, column in enumerate(columns):
        is_number = numbers_from is not None and index >= numbers_from
        rows.add_column(column, justify="right" if is_number else "left", overflow="fold")
    return rows


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"
