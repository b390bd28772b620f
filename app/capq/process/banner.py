"""What a server prints when it starts: where it listens, its replicas, and something to try."""

from __future__ import annotations

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from time import monotonic
from typing import TYPE_CHECKING

import anyio
import click

from capq.config.schema import Config
from capq.frontend.telemetry.access_log import STANDARD_OUTPUT
from capq.process.affinity_proxy import EVERY_ADDRESS, UPSTREAMS
from capq.process.servers import Servers
from capq.protocol.enums import ReplicaState

if TYPE_CHECKING:
    from capq.broker.runtime import Runtime

FIRST_PROBES_S = 1.0
MAX_LISTED = 12


async def show(servers: Servers, config: Config, *, offers_chat: bool) -> None:
    # An access log on standard output must hold nothing but JSON.
    with redirect_stdout(sys.stderr if config.frontend.access_log == STANDARD_OUTPUT else sys.stdout):
        await _show(servers, config, offers_chat)


async def _show(servers: Servers, config: Config, offers_chat: bool) -> None:
    show_addresses(servers.addresses)
    if not servers.broker:
        _row("Broker", config.frontend.broker)
    elif runtime := servers.broker.runtime:
        _row("Store", _store(runtime, config))
    if servers.frontend and config.frontend.host == EVERY_ADDRESS:
        why = f", as {UPSTREAMS} implies; --host narrows it" if os.environ.get(UPSTREAMS) else ""
        _row("", f"HTTP listens on every address of this host ({EVERY_ADDRESS}){why}.")
    await first_probes(servers)  # The curl line should name a real model.
    replicas = _replicas(servers)
    for index, (url, state, models) in enumerate(replicas[:MAX_LISTED]):
        _row("" if index else "Replicas", f"{url}  {state.name.lower()}  {', '.join(models[:3])}".rstrip())
    if len(replicas) > MAX_LISTED:
        _row("", f"and {len(replicas) - MAX_LISTED} more")
    if not replicas and servers.broker:
        is_sought = any(pool.discovery for pool in config.pools.values())
        remedy = "discovery is looking for them" if is_sought else "add one with `capq replica add URL`"
        _row("Replicas", f"none yet; {remedy}")
    if "Frontend" in servers.addresses:
        names = [*config.models, *(model for _, _, models in replicas for model in models)]
        model = next((name for name in names if offers_chat and not name.endswith("*")), None)
        has_tenants = (
            runtime.tenants() if servers.broker and (runtime := servers.broker.runtime) else config.tenants
        )
        key = ' -H "authorization: Bearer $KEY"' if has_tenants else ""
        _row("Try", curl_line(servers.addresses["Frontend"], model) + key)
    else:
        authority = "CAPQ_BROKER_CA=ca.pem " if config.broker.tls.cert else ""
        _row("Try", f"{authority}capq frontend --broker {servers.addresses['Broker']}")
    if servers.broker and config.broker.elect:
        _row("", "(It grants only while it leads the election. Its log and `capq status` tell.)")
    elif servers.broker and servers.broker.runtime and servers.broker.runtime.core.recovering:
        recovery_s = config.broker.session.timeout + config.broker.session.margin
        _row("", f"(The broker lets requests through from {recovery_s:g} s after it starts.)")


async def first_probes(servers: Servers) -> None:
    with anyio.move_on_after(FIRST_PROBES_S):
        while not (replicas := _replicas(servers)) or any(s is ReplicaState.STARTING for _, s, _ in replicas):
            await anyio.sleep(0.02)


def show_addresses(addresses: dict[str, str]) -> None:
    click.echo("\n".join(_format(name, address) for name, address in addresses.items()))


def curl_line(url: str, model: str | None) -> str:
    if model is None:
        return f"curl {url}/health"
    body = {"model": model, "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    options = ["-H", "content-type: application/json", "-d", json.dumps(body)]
    return shlex.join(["curl", "-N", f"{url}/v1/chat/completions", *options])


def _store(runtime: Runtime, config: Config) -> str:
    changes = runtime.changes_place or ("the election's store" if config.broker.elect else "")
    if not (keeper := runtime.observer.keeper):
        return "none, so usage is not kept" + (
            f"; run-time changes are in {changes}" if changes else ", nor are changes"
        )
    is_beside = keeper.database.file and str(keeper.database.file.parent) == changes
    elsewhere = f"; run-time changes are in {changes}" if changes and not is_beside else ""
    return (
        keeper.database.shown + (f" (cannot be used: {keeper.trouble})" if keeper.trouble else "") + elsewhere
    )


def _replicas(servers: Servers) -> list[tuple[str, ReplicaState, list[str]]]:
    if servers.broker and (runtime := servers.broker.runtime):
        return [(r.url, r.state, list(r.facts.models)) for r in runtime.core.views.replicas(monotonic())]
    infos = servers.frontend.routes.replicas.values() if servers.frontend and servers.frontend.routes else ()
    return [(info.url, info.state, list(info.models)) for info in infos]


def _row(name: str, text: str) -> None:
    click.echo(_format(name, text))


def _format(name: str, text: str) -> str:
    return f"{click.style(name.ljust(9), bold=True)} {text}"
