"""Finds what would stop a server with valid settings from starting. `capq check` uses it too."""

from __future__ import annotations

import ssl
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from capq.broker import exposure
from capq.broker.kubernetes import KubernetesError, require_extra
from capq.config.broker import is_postgres
from capq.config.election import election_target
from capq.config.frontend import OPEN_FRONTEND
from capq.config.schema import Config
from capq.config.sections import Tls
from capq.frontend.telemetry.access_log import why_unwritable
from capq.net.addresses import is_loopback
from capq.net.tls import client_context


def broker_obstacles(config: Config, *, has_frontend: bool) -> Iterator[str]:
    yield from unguarded_ports(config)
    yield from exposed_secrets(config, has_frontend=has_frontend)
    yield from store_obstacles(config)
    yield from broker_host_obstacles(config)


def exposed_secrets(config: Config, *, has_frontend: bool) -> Iterator[str]:
    """Yields the ways in which strangers could use or overhear the replicas' keys and etcd's password."""
    broker = config.broker
    needs_keys = bool(config.tenants or config.issuers)
    is_open = has_frontend and config.frontend.lets_anyone_in and not (needs_keys or broker.insecure)
    if is_open and any(map(exposure.has_keys, config.pools.values())):
        yield f"on {config.frontend.host}, {OPEN_FRONTEND}"
    yield from exposure.of_pools(broker, config.pools)
    if broker.etcd.password and (cause := exposure.to_etcd(broker, "`broker.etcd.password`")):
        yield cause


def store_obstacles(config: Config) -> Iterator[str]:
    budgeted = next((name for name, tenant in config.tenants.items() if tenant.budget), None)
    if budgeted and not config.broker.has_store:
        cause = (
            f"the budget of tenant {budgeted!r} would start again with each broker, since there is no store"
        )
        yield f"{cause}. Set `broker.store`, for elected brokers to one PostgreSQL database"


def unguarded_ports(config: Config) -> Iterator[str]:
    broker = config.broker
    if not (is_loopback(broker.host or "127.0.0.1") or broker.checks_callers or broker.insecure):
        yield (
            f"a broker on {broker.host} gives the replicas' keys, and control of the fleet, to anyone "
            "who can reach it. Set CAPQ_TOKEN here and on each frontend, or pass --insecure"
        )
    if not (is_loopback(broker.admin_host) or broker.token or broker.insecure):
        yield "the dashboard and metrics beyond loopback need CAPQ_TOKEN, or --insecure"


def broker_host_obstacles(config: Config) -> Iterator[str]:
    """Yields the packages and files that the broker needs and this host lacks."""
    broker = config.broker
    if (broker.elect and election_target(broker.elect).kind == "kubernetes") or any(
        pool.discovery and pool.discovery.kubernetes for pool in config.pools.values()
    ):
        try:
            require_extra()
        except KubernetesError as error:
            yield str(error)
    if is_postgres(broker.store or "") and not find_spec("psycopg"):
        yield "PostgreSQL needs an extra. In capq's clone: pip install '.[postgres]'"
    yield from _tls_obstacles("broker.tls", broker.tls)
    yield from _tls_obstacles("broker.etcd.tls", broker.etcd.tls)
    for name, pool in config.pools.items():
        yield from _tls_obstacles(f"pools.{name}.tls", pool.tls)


def frontend_obstacles(config: Config, *, has_remote_broker: bool) -> Iterator[str]:
    yield from _tls_obstacles("frontend.tls", config.frontend.tls)
    if has_remote_broker:
        yield from _tls_obstacles("frontend.broker_tls", config.frontend.broker_tls)
    if (path := config.frontend.access_log) and (cause := why_unwritable(path)):
        yield f"cannot write the access log {path}: {cause}"
    if config.frontend.traces:
        yield from _tracing_obstacles()


def _tracing_obstacles() -> Iterator[str]:
    try:
        import_module("capq.frontend.telemetry.span_export").exporter_class()
    except ImportError:
        yield "--traces needs an extra. In capq's clone: pip install '.[otel]'"
    except ValueError as error:
        yield str(error)


def _tls_obstacles(key: str, tls: Tls) -> Iterator[str]:
    try:
        if any(tls.files):
            client_context(tls.files, "h2")
    except ssl.SSLError as error:
        cause = "expected PEM files, with a key that has no password and matches its certificate"
        yield f"{key}: {cause} ({error.reason or 'it cannot be parsed'})"
    except OSError as error:
        yield f"{key}: cannot read {error.filename}: {error.strerror}"
