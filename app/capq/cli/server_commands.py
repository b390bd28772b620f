"""The commands that run servers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import click

from capq.cli.options import CAPACITY, STORE, Flag, with_settings

if TYPE_CHECKING:
    from capq.config.sources import Sources

_FRONTEND_FLAGS = (
    Flag("--host", ("frontend.host",), "HOST", "The address for HTTP. [default: 127.0.0.1]"),
    Flag("--port", ("frontend.port",), "PORT", "The port for HTTP; 0 picks one. [default: 7770]"),
    Flag("--workers", ("frontend.workers",), "N", "Processes that share the port. [default: 1]"),
    Flag("--zone", ("frontend.zone",), "NAME", "Prefer the replicas of this zone when that costs little."),
    Flag("--grpc-port", ("frontend.grpc_port",), "PORT", "A second port, to keep gRPC clients apart."),
    Flag(
        "--access-log",
        ("frontend.access_log",),
        "FILE",
        "Append a line of JSON for each request; - is stdout.",
    ),
    Flag("--traces", ("frontend.traces",), "", "Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT."),
    Flag(
        "--run-dir",
        ("frontend.run_dir",),
        "DIR",
        "A private folder, for `capq node`, --take-over and what is kept.",
    ),
)
_BROKER_FLAGS = (
    Flag("--admin-port", ("broker.admin_port",), "PORT", "For the dashboard and metrics. [default: 7772]"),
    STORE,
    Flag("--insecure", ("broker.insecure",), "", "Trust the network: need no CAPQ_TOKEN, tenants or TLS."),
    Flag(
        "--record-trace",
        ("broker.record_trace",),
        "FILE",
        "Append a trace for `capq simulate`; it holds no text.",
    ),
)
_port = partial(click.option, type=click.IntRange(0, 65535))
_take_over = click.option(
    "--take-over", is_flag=True, help="Replace the frontend that runs in --run-dir, refusing no connection."
)


@click.command(short_help="Serve requests from some replicas: a frontend with its own broker.")
@with_settings(
    CAPACITY,
    *_FRONTEND_FLAGS,
    Flag("--broker-host", ("broker.host",), "HOST", "Let other frontends join the broker at this address."),
    Flag("--broker-port", ("broker.port",), "PORT", "The port for the broker's gRPC. [default: 7771]"),
    *_BROKER_FLAGS,
    takes_urls=True,
)
@_take_over
def serve(sources: Sources, take_over: bool) -> None:
    """Serve requests from the replicas at the URLs: a frontend with its own broker.

    \b
    capq serve http://gpu-1:8000 http://gpu-2:8000 --capacity 32
    """
    from capq.process.affinity_proxy import with_presets
    from capq.process.serve import run

    run(with_presets(sources), "serve", take_over=take_over)


@click.command(short_help="Run the broker that frontends on many hosts share.")
@with_settings(
    CAPACITY,
    Flag("--host", ("broker.host",), "HOST", "The address for gRPC. [default: 127.0.0.1]"),
    Flag("--port", ("broker.port",), "PORT", "The port for gRPC; 0 picks one. [default: 7771]"),
    Flag(
        "--elect",
        ("broker.elect",),
        "URL",
        "Lead or stand by, as etcd://HOST:PORT/NAME or kubernetes://NAMESPACE/NAME decides.",
    ),
    Flag("--run-dir", ("broker.run_dir",), "DIR", "A private folder for the store and run-time changes."),
    *_BROKER_FLAGS,
    takes_urls=True,
)
def broker(sources: Sources) -> None:
    """Run the broker for the replicas at the URLs. Frontends on many hosts share it.

    \b
    CAPQ_TOKEN=... capq broker http://gpu-1:8000 http://gpu-2:8000 --host 0.0.0.0
    """
    from capq.process.serve import run

    run(sources, "broker")


@click.command(short_help="Run a frontend that takes its slots from a shared broker.")
@with_settings(
    Flag(
        "--broker",
        ("frontend.broker",),
        "HOST:PORT",
        "The broker's address, or those of all elected brokers with commas. [default: 127.0.0.1:7771]",
    ),
    *_FRONTEND_FLAGS,
    Flag("--on-broker-loss", ("frontend.on_broker_loss",), "share|wait|abort", "[default: share]"),
    Flag("--insecure", ("frontend.insecure",), "", "Add the replicas' keys for clients that nothing checks."),
    takes_urls=False,
)
@_take_over
def frontend(sources: Sources, take_over: bool) -> None:
    """Run a frontend. It learns its replicas from the broker, and may start before it.

    \b
    CAPQ_TOKEN=... capq frontend --broker broker-host:7771
    """
    from capq.process.serve import run

    run(sources, "frontend", take_over=take_over)


@click.command(short_help="See it work: mock replicas, a broker, a frontend and some chats.")
@_port("--port", help="The port for HTTP. [default: 7770 if it is free]")
@_port("--broker-port", help="The port for gRPC. [default: 7771 if it is free]")
@_port("--admin-port", help="The port for the dashboard. [default: 7772 if it is free]")
@click.option("--duration", type=click.FloatRange(0), metavar="SECONDS", help="[default: until Ctrl-C]")
def demo(port: int | None, broker_port: int | None, admin_port: int | None, duration: float | None) -> None:
    """Run mock replicas with a prefix cache, a broker, a frontend and some chat traffic."""
    from capq.cli.demo import run

    run(port, broker_port, admin_port, duration)
