"""Prints what `capq check` found, as plain lines that suit a terminal and a CI log."""

from __future__ import annotations

from collections import Counter

import anyio
import click

from capq.broker.core import PoolView, ReplicaView
from capq.broker.probes.requests import REFUSED
from capq.cli.check import findings
from capq.cli.check.survey import survey
from capq.config.document import ConfigError
from capq.config.sources import Sources
from capq.engines.engine import EngineLoad

_HEADER = ("REPLICA", "STATE", "ENGINE", "CAPACITY", "CONTEXT", "LOAD", "MODELS")
_COLOURS = {"error": "red", "warning": "yellow"}


def run(sources: Sources, *, offline: bool, strict: bool, wait_s: float | None) -> bool:
    """Runs the checks, prints the report, and says whether the configuration passes."""
    try:
        config = sources.load()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    if not config.pools and not sources.file:
        raise click.UsageError("Name a file, as in `capq check --config capq.yaml`, or some replicas' URLs.")
    found = list(findings.in_settings(config))
    if not offline:
        seen = anyio.run(survey, config, wait_s, _say_loading)
        for pool in seen.fleet.pools:
            click.echo(_table(pool))
        if wait_s is None and any(each.detail.endswith(REFUSED) for each in seen.fleet.replicas):
            click.echo(
                "vLLM takes no connections while it loads its model. To wait for that, add --wait 600."
            )
        found += [
            *findings.on_this_host(config),
            *findings.in_fleet(seen),
            *findings.in_targets(config, seen),
            *findings.in_prices(config, seen),
            *findings.in_shared_caches(config, seen),
        ]
    for level, text in sorted(found, key=lambda finding: finding.level):
        click.echo(f"{click.style(level, fg=_COLOURS[level])}: {text}")
    counts: Counter[str] = Counter(finding.level for finding in found)
    summary = " and ".join(_count(counts[level], level) for level in _COLOURS if counts[level])
    pools = _count(len(config.pools), "pool")
    click.echo(f"The settings are valid, with {pools}. Found {summary or 'nothing wrong'}.")
    return not (found if strict else counts["error"])


def _say_loading(replicas: list[ReplicaView], wait_s: float) -> None:
    names = findings.abbreviate(replica.url for replica in replicas)
    click.echo(f"Waiting up to {wait_s:g} s for {names}: a model may be loading.", err=True)


def _table(pool: PoolView) -> str:
    slots = sum(replica.capacity for replica in pool.replicas if replica.limit)
    lines = [f"Pool {pool.name}: {_count(len(pool.replicas), 'replica')}, {_count(slots, 'slot')} up"]
    if pool.settings.discovery and pool.settings.discovery.registration:
        lines.append("  Only a running broker knows the replicas that have registered: see `capq status`.")
    if pool.replicas:
        rows = [_HEADER, *map(_row, pool.replicas)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines) + "\n"


def _row(replica: ReplicaView) -> tuple[str, ...]:
    facts = replica.facts
    is_probed = replica.settings.protocol != "none" and not replica.settings.provider
    return (
        replica.url,
        replica.state.name.lower() if is_probed else "not probed",
        (facts.engine or "-") + (f" ({replica.role})" if replica.role else ""),
        f"{replica.capacity} ({replica.capacity_source})",
        str(facts.context_length or "-"),
        _load(replica.load) if replica.load else "-",
        findings.abbreviate(facts.models) or "-",
    )


def _load(load: EngineLoad) -> str:
    if load.loaded_models is not None:
        return f"{len(load.loaded_models)} loaded ({load.source})"
    return f"{sum(load.running)} running, {sum(load.waiting)} waiting ({load.source})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
