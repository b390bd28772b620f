"""The broker's status for a terminal: all of it, or the worst of it on one screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

from rich.console import RenderableType
from rich.styled import Styled
from rich.table import Table
from rich.text import Text

from capq.broker.election.state import ElectionState
from capq.cli.batch_view import batch_lines, batch_table
from capq.cli.budget_view import budget_table
from capq.cli.device_view import device_table, resting_phase
from capq.cli.replica_view import engine_table, model_names, replica_table
from capq.cli.tenant_view import tenant_table, usage_table
from capq.cli.views import WIDE, Sanitized, figure, hits, rate, seconds, table
from capq.protocol.messages import LOST_STATES
from capq.v1 import broker_pb2 as pb

POOL_LINES = 4  # A pool takes a blank line, two summary lines and its table's header.

_Entry = TypeVar("_Entry")

_SUSPECTS = {
    pb.SUSPECT_QUEUE: "Queue",
    pb.SUSPECT_REPLICA: "Replicas",
    pb.SUSPECT_TENANT: "Tenants",
    pb.SUSPECT_CACHE: "Cache",
    pb.SUSPECT_FRONTEND: "Frontends",
    pb.SUSPECT_STORE: "Store",
}
_NAMED_ONLY_IF_FOUND = (pb.SUSPECT_FRONTEND, pb.SUSPECT_STORE)
_OK, _CHECK, _TROUBLE = ("ok", "green"), ("CHECK", "bold yellow"), ("TROUBLE", "bold red")
_UNCHECKED = ("?", "dim")
_NO_POOLS = "There are no pools. Add a replica with `capq replica add URL`."


def full(status: pb.GetStatusResponse, width: int) -> RenderableType:
    """Renders the whole status, in the order of the configuration."""
    parts: list[RenderableType] = [_verdict(status)]
    advised: set[str] = set()
    for finding in status.findings:
        parts.append(_finding(finding))
        if finding.advice and finding.advice not in advised:
            advised.add(finding.advice)
            parts.append(_advice(finding))
    for pool in status.pools:
        parts += ["", _pool_line(pool), _activity_line(pool), *batch_lines(pool)]
        if width < WIDE and (models := model_names([m for each in pool.replicas for m in each.models])):
            parts.append(Text(f"  Models: {models}", style="dim"))
        parts.append(replica_table(pool.replicas, width, truncate=False))
        if engines := [each for each in pool.replicas if each.engine]:
            parts += ["", engine_table(engines, width)]
    if status.devices:
        parts += ["", device_table(status.devices, truncate=False)]
    if status.batches:
        parts += ["", batch_table(status.batches)]
    if status.targets:
        parts += ["", _target_table(status.targets, width)]
    if status.tenants:
        parts += ["", (usage_table if width >= WIDE else tenant_table)(status.tenants)]
    if any(each.HasField("budget") for each in status.tenants):
        parts += ["", budget_table(status.tenants)]
    return Sanitized(*parts, *([] if status.pools else [_NO_POOLS]))


def glance(status: pb.GetStatusResponse, warning: str, width: int, height: int) -> RenderableType:
    """Renders the worst of the status on one screen. `warning` says why the status cannot be trusted."""
    head = [Text(warning, style="bold red")] if warning else []
    suspects = dict.fromkeys(each.suspect for each in status.findings)
    by_suspect = ([each for each in status.findings if each.suspect == suspect] for suspect in suspects)
    interleaved = [_finding(each) for group in zip_longest(*by_suspect) for each in group if each]
    found, more_found = _fit(interleaved, max(len(_SUSPECTS), height // 5), "findings")
    advice = [_advice(each) for each in status.findings[:1] if each.advice]
    top = [_verdict(status), *found[:1], *advice, *found[1:], *more_found]
    tenants = sorted(status.tenants, key=lambda each: (-each.waiting, -each.recent.refusals, -each.in_flight))
    max_rows = max(2, height // 6)
    tenant_lines = min(len(tenants), max_rows) + 2 if tenants else 0
    parts: list[RenderableType] = [*map(_one_line, top)]
    device_lines = min(len(status.devices), max_rows) + 2 if status.devices else 0
    below = tenant_lines + device_lines + (min(len(status.batches), max_rows) + 2 if status.batches else 0)
    parts += _pools(status, width, height - len(head) - len(top) - below)
    if status.devices:
        devices, more = _fit(sorted(status.devices, key=lambda each: not each.next), max_rows, "devices")
        parts += ["", device_table(devices, truncate=True), *more]
    if status.batches:
        batches, more = _fit(list(status.batches), max_rows, "batches")
        parts += ["", batch_table(batches), *more]
    if tenants:
        shown, more = _fit(tenants, max_rows, "tenants")
        parts += ["", tenant_table(shown), *more]
    return Sanitized(*map(_one_line, head), *(Styled(part, "dim" if warning else "") for part in parts))


def _pools(status: pb.GetStatusResponse, width: int, lines: int) -> Iterator[RenderableType]:
    blamed = {each.subject for each in status.findings}

    def pool_order(pool: pb.PoolStatus) -> tuple[bool, int]:
        is_blamed = pool.name in blamed or any(each.url in blamed for each in pool.replicas)
        return not is_blamed, -int(pool.longest_wait_s)

    def replica_order(replica: pb.ReplicaStatus) -> tuple[float, ...]:
        is_lost, recent = replica.state in LOST_STATES, replica.recent
        slowness_s = recent.first_token_mean_s + replica.pending_prefill_s
        use = replica.in_flight / max(1, replica.capacity)
        return not is_lost, replica.url not in blamed, -recent.failures, -slowness_s, -use

    if not status.pools:
        yield _NO_POOLS
    pools = sorted(status.pools, key=pool_order)
    lines -= sum(len(batch_lines(pool)) for pool in pools[: lines // POOL_LINES])
    rows_of_pools = _share_rows([len(pool.replicas) for pool in pools], lines)
    for pool, rows in zip(pools, rows_of_pools, strict=False):
        replicas = list(pool.replicas)
        if len(replicas) > rows:  # When all fit, a stable order is easier to follow.
            replicas.sort(key=replica_order)
        shown, more = _fit(replicas, rows, "replicas")
        yield from ("", _one_line(_pool_line(pool)), _one_line(_activity_line(pool)))
        yield from batch_lines(pool)
        yield replica_table(shown, width, truncate=True)
        yield from more
    if left_out := len(pools) - len(rows_of_pools):
        yield Text(f"and {left_out:,} more pool{'s' * (left_out > 1)}", style="dim")


def _share_rows(wanted: list[int], lines: int) -> list[int]:
    """Divides the lines among the first pools, as rows of replicas. A pool that cannot have two is cut."""
    rows = [min(2, count) for count in wanted[: max(1, lines // POOL_LINES)]]

    def spare() -> int:
        return lines - POOL_LINES * len(rows) - sum(rows) - (len(rows) < len(wanted))

    while len(rows) > 1 and spare() < 0:
        rows.pop()
    while spare() > 0 and (short := [index for index, count in enumerate(rows) if count < wanted[index]]):
        rows[min(short, key=rows.__getitem__)] += 1
    return rows


def _fit(entries: list[_Entry], lines: int, noun: str) -> tuple[list[_Entry], list[Text]]:
    """Returns the entries that fit in `lines`, and a line that counts the rest."""
    if len(entries) <= lines:
        return entries, []
    return entries[: lines - 1], [Text(f"  and {len(entries) - lines + 1:,} more {noun}", style="dim")]


def _verdict(status: pb.GetStatusResponse) -> Text:
    if status.standby:
        text = f"This is a standby; {ElectionState(status.leader, status.election_trouble).who_leads()}"
        advice = ". Add it to --broker." if status.leader else "."
        return Text(text + advice, style="bold red" if status.election_trouble else "bold yellow")
    if status.recovering:
        return Text("The broker has just started, and grants nothing for a few seconds.", style="yellow")
    line = Text()
    for suspect, name in _SUSPECTS.items():
        found = [each for each in status.findings if each.suspect == suspect]
        verdict = _OK if not found else _TROUBLE if any(each.severe for each in found) else _CHECK
        if suspect in status.unchecked:
            verdict = _UNCHECKED
        if found or suspect not in _NAMED_ONLY_IF_FOUND:
            line.append(f"{name} ", style="bold").append(*verdict).append("   ")
    sessions = f"{status.sessions:,} session{'s' * (status.sessions != 1)}"
    return line.append(f"{sessions}, {_form(status)}", style="dim")


def _form(status: pb.GetStatusResponse) -> str:
    """Says whether the broker and the frontends' workers are compiled."""
    broker = "compiled" if status.is_compiled else "plain"
    unlike = status.plain_frontends if status.is_compiled else status.frontends - status.plain_frontends
    return (
        f"{broker} broker, {status.plain_frontends:,} of {status.frontends:,} workers plain"
        if unlike
        else broker
    )


def _finding(finding: pb.Finding) -> Text:
    return Text(f"  {finding.text}", style="red" if finding.severe else "yellow")


def _advice(finding: pb.Finding) -> Text:
    return Text(f"    {finding.advice}", style="dim")


def _pool_line(pool: pb.PoolStatus) -> Text:
    slots = f"  {pool.in_flight:,} of {pool.capacity:,} slots in use, "
    line = Text.assemble((f"Pool {pool.name}", "bold"), slots)
    line.append(f"{pool.waiting:,} waiting", style="yellow" if pool.waiting else "")
    line.append(f" (the longest for {seconds(pool.longest_wait_s)})" if pool.waiting else "")
    asleep = sum(resting_phase(each) == "asleep" for each in pool.replicas)
    return line.append(f", {asleep:,} asleep" if asleep else "")


def _activity_line(pool: pb.PoolStatus) -> Text:
    recent = pool.recent
    terms = [f"{rate(recent.requests, recent)} requests/s"]
    if recent.HasField("queue_wait_mean_s"):
        terms.append(f"mean wait {seconds(recent.queue_wait_mean_s)}")
    if recent.first_tokens:
        terms.append(f"first token {seconds(recent.first_token_mean_s)}")
    if recent.HasField("cache_hits"):
        terms.append(f"cache hits {hits(recent)}")
        if pool.HasField("cache_accuracy"):
            terms[-1] += f" (predictions {pool.cache_accuracy:.0%} right)"
    return Text(f"  {', '.join(terms)}", style="dim")


def _target_table(targets: Sequence[pb.TargetStatus], width: int) -> Table:
    """Compares the targets of each name under `models`, since the broker started."""
    titles = ["Model", "Target", "Served", "Failed", "Overflowed", "1st token"]
    titles += ["Its p95", "Answer", "Output", "Weight"] * (width >= WIDE)
    rows, last_name = table(*titles, numbers_from=2), ""
    for target in targets:
        times_s = target.first_token_mean_s, target.first_token_p95_s, target.answer_s
        cells: tuple[RenderableType, ...] = (
            Text("" if target.name == last_name else target.name),
            Text(f"{target.pool}: {target.model}" if target.model else target.pool),
            *(f"{count:,}" for count in (target.served, target.failed, target.overflowed)),
            *(seconds(each) if each else "-" for each in times_s),
            figure(target.output_tokens or None, ",.0f"),
            figure(target.weight or None, "g"),
        )
        rows.add_row(*cells[: len(titles)])
        last_name = target.name
    return rows


def _one_line(text: Text) -> Text:
    text.plain = text.plain.replace("\n", " ")
    text.no_wrap, text.overflow = True, "ellipsis"
    return text
