"""Calls a running broker for the commands that inspect or change it. Of several, it calls the leader."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import click

from capq.cli.options import warn_of_misspelt_variables
from capq.protocol.addresses import BROKER_PORT, broker_addresses
from capq.protocol.leadership import broker_id, rivalry

if TYPE_CHECKING:
    import grpc

    from capq.protocol.channels import Endpoint
    from capq.v1.broker_pb2 import GetStatusResponse

CALL_S = 5.0
STRAGGLERS_S = 0.5
RIVALS_S = 1.0


class Remote:
    """gRPC is imported only by the calls, so that `--help` is quick. Fields that are None are left out."""

    def __init__(self, addresses: str) -> None:
        self._addresses = broker_addresses(addresses)

    def status(self) -> GetStatusResponse:
        """A standby's, if no leader answers."""
        answer: GetStatusResponse = self.call("GetStatus")
        return answer

    def watch(self) -> Iterator[GetStatusResponse]:
        """Looks for the leader again whenever a standby answers. Ends only by raising."""
        import grpc

        while True:
            with ExitStack() as stack:
                call = _start(self._leader(stack), "WatchStatus", {}, timeout_s=None)
                try:
                    while not (status := _next_within(call, CALL_S).status).standby:
                        yield status
                except (grpc.RpcError, StopIteration):
                    is_gone = call.code().name in ("OK", "CANCELLED", "UNAVAILABLE")
                    cause = "the broker has stopped answering" if is_gone else call.details()
                    raise click.ClickException(cause) from None
            yield status
            time.sleep(1)

    def rivalry(self) -> str:
        """A warning, if several brokers lead. They are asked twice, since a handover may look like that."""
        from capq.protocol.channels import SERVING

        with ExitStack() as stack:
            channels = self._channels(stack)

            def ask() -> str:
                checks = {each.target: _check(channel, RIVALS_S) for each, channel in channels.items()}
                return rivalry(
                    {
                        broker_id(check.trailing_metadata()): target
                        for target, check in checks.items()
                        if not check.exception() and check.result() == SERVING
                    }
                )

            return ask() and ask() if len(channels) > 1 else ""

    def call(self, method: str, **fields: Any) -> Any:
        with ExitStack() as stack:
            call = _start(self._leader(stack), method, fields, CALL_S)
            if call.exception():
                raise self._refusal(call)
            return call.result()

    def call_all(self, method: str, **fields: Any) -> Any:
        """For what standbys should hear too. Returns the leader's answer."""
        with ExitStack() as stack:
            calls = [_start(channel, method, fields, CALL_S) for channel in self._channels(stack).values()]
            for call in _as_they_end(calls):
                if not call.exception():
                    with suppress(queue.Empty):
                        list(_as_they_end(calls, STRAGGLERS_S))
                    return call.result()
            refusals = [call for call in calls if not _is_silent(call) or _stands_by(call)]
            if not refusals:
                raise self._no_broker(_cause(calls[-1]))
            raise self._refusal(min(refusals, key=_stands_by))

    def _leader(self, stack: ExitStack) -> grpc.Channel:
        """Or a standby, if no leader answers."""
        from capq.protocol.channels import SERVING

        checks = {_check(channel, CALL_S): channel for channel in self._channels(stack).values()}
        standby, cause = None, ""
        for check in _as_they_end(list(checks)):
            if check.exception():
                cause = _cause(check)
            elif check.result() == SERVING:
                return checks[check]
            else:
                standby = checks[check]
        if standby is None:
            raise self._no_broker(cause)
        return standby

    def _channels(self, stack: ExitStack) -> dict[Endpoint, grpc.Channel]:
        import grpc

        from capq.protocol.channels import endpoints_of
        from capq.protocol.tls import broker_files

        endpoints, cause, tls = [], "", broker_files(os.environ)
        for address in self._addresses:
            try:
                endpoints += endpoints_of(address)
            except OSError as error:
                cause = str(error.strerror)
        if not endpoints:
            raise self._no_broker(cause)
        try:
            return {endpoint: stack.enter_context(endpoint.channel(grpc, tls)) for endpoint in endpoints}
        except OSError as error:
            raise click.ClickException(f"cannot read {error.filename}: {error.strerror}") from None

    def _refusal(self, call: Any) -> click.ClickException:
        from capq.protocol.channels import STANDING_BY

        if _stands_by(call):
            who_leads = call.details().removeprefix(STANDING_BY)
            return click.ClickException(f"only standbys answer at {', '.join(self._addresses)}{who_leads}")
        return click.ClickException(str(call.details()))

    def _no_broker(self, cause: str) -> click.ClickException:
        return click.ClickException(
            f"no capq broker answers at {', '.join(self._addresses)} ({cause}).\n"
            f"--broker takes the gRPC address of `serve` or `broker`, by default on port {BROKER_PORT}. "
            "With TLS, it must match the broker's certificate, and CAPQ_BROKER_CA must be set."
        )


def _start(channel: grpc.Channel, method: str, fields: dict[str, Any], timeout_s: float | None) -> Any:
    """Returns a future, or for a method that streams, its answers."""
    from capq.protocol.channels import token_metadata
    from capq.v1 import broker_pb2, broker_pb2_grpc

    request = getattr(broker_pb2, f"{method}Request")(**fields)
    try:
        metadata = token_metadata(os.environ.get("CAPQ_TOKEN"))
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    stub = getattr(broker_pb2_grpc.BrokerServiceStub(channel), method)
    return getattr(stub, "future", stub)(request, timeout=timeout_s, metadata=metadata)


def _check(channel: grpc.Channel, timeout_s: float) -> Any:
    """Asks whether it leads, and returns a future."""
    from capq.protocol.channels import HEALTH_CHECK, WHETHER_IT_LEADS

    ask: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(HEALTH_CHECK)
    return ask.future(WHETHER_IT_LEADS, timeout=timeout_s)


def _as_they_end(calls: list[Any], timeout_s: float | None = None) -> Iterator[Any]:
    """Raises queue.Empty if none ends for that long."""
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for call in calls:
        call.add_done_callback(ended.put)
    return (ended.get(timeout=timeout_s) for _ in calls)


def _next_within(answers: Any, timeout_s: float) -> Any:
    timer = threading.Timer(timeout_s, answers.cancel)
    timer.start()
    try:
        return next(answers)
    finally:
        timer.cancel()


def _is_silent(call: Any) -> bool:
    return call.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "UNKNOWN")


def _stands_by(call: Any) -> bool:
    from capq.protocol.channels import STANDING_BY

    return str(call.details()).startswith(STANDING_BY)


def _cause(call: Any) -> str:
    from capq.protocol.channels import connect_failure

    is_frontend = str(call.details()).startswith("capq: ")
    return "that is a frontend's port" if is_frontend else connect_failure(call.details())


def broker_option(command: Callable[..., None]) -> Callable[..., None]:
    def checked(_: click.Context, __: click.Parameter, remote: Remote) -> Remote:
        warn_of_misspelt_variables()
        return remote

    return click.option(
        "--broker",
        "remote",
        type=Remote,
        callback=checked,
        metavar="HOST:PORT",
        default=f"127.0.0.1:{BROKER_PORT}",
        envvar="CAPQ_BROKER",
        show_default=True,
        help="The broker's address. Its token, if it has one, comes from CAPQ_TOKEN.",
    )(command)
