"""Calls a running broker for the commands that inspect or change it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from capq.protocol.addresses import BROKER_PORT, broker_addresses
from capq.protocol.channels import CLIENT_OPTIONS, connect_failure, token_metadata

if TYPE_CHECKING:
    import grpc

    from capq.v1.broker_pb2 import GetStatusResponse

CALL_S = 5.0


class Remote:
    def __init__(self, addresses: str) -> None:
        self._addresses = broker_addresses(addresses)

    def status(self) -> GetStatusResponse:
        answer: GetStatusResponse = self.call("GetStatus")
        return answer

    def call(self, method: str, **fields: Any) -> Any:
        """Tries each address in turn. Fields that are None are left out."""
        import grpc

        from capq.v1 import broker_pb2, broker_pb2_grpc

        request = getattr(broker_pb2, f"{method}Request")(**fields)
        metadata = token_metadata(os.environ.get("CAPQ_TOKEN", "").strip())
        codes, cause = grpc.StatusCode, ""
        silent = (codes.UNAVAILABLE, codes.DEADLINE_EXCEEDED, codes.UNIMPLEMENTED, codes.UNKNOWN)
        for address in self._addresses:
            with _channel(address) as channel:
                stub = broker_pb2_grpc.BrokerServiceStub(channel)
                try:
                    return getattr(stub, method)(request, timeout=CALL_S, metadata=metadata)
                except grpc.RpcError as error:
                    if str(error.details()).startswith("capq: "):
                        cause = "that is a frontend's port"
                    elif error.code() in silent:
                        cause = connect_failure(error.details())
                    else:
                        raise click.ClickException(str(error.details())) from None
        raise click.ClickException(
            f"no capq broker answers at {', '.join(self._addresses)} ({cause}).\n"
            f"--broker takes the gRPC address of `serve` or `broker`, by default on port {BROKER_PORT}. "
            "With TLS, it must match the broker's certificate, and CAPQ_BROKER_CA must be set."
        )


def _channel(address: str) -> grpc.Channel:
    import grpc

    from capq.protocol.tls import broker_files

    if not any(files := broker_files(os.environ)):
        return grpc.insecure_channel(address, CLIENT_OPTIONS)
    try:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files.pem()), CLIENT_OPTIONS)
    except OSError as error:
        raise click.ClickException(f"cannot read {error.filename}: {error.strerror}") from None


def broker_option(command: Callable[..., None]) -> Callable[..., None]:
    return click.option(
        "--broker",
        "remote",
        type=Remote,
        metavar="HOST:PORT",
        default=f"127.0.0.1:{BROKER_PORT}",
        envvar="CAPQ_BROKER",
        show_default=True,
        help="The broker's address. Its token, if it has one, comes from CAPQ_TOKEN.",
    )(command)
