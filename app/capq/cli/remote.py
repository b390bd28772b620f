"""Calls a running broker for the commands that inspect or change it. Of several, it calls the leader."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from google.protobuf.message_factory import GetMessageClass

from capq.net.addresses import BROKER_PORT, broker_addresses
from capq.net.brokers import BrokerAddress, secret_metadata
from capq.net.grpc_connection import CANCELLED, UNAVAILABLE, UNIMPLEMENTED, CallFailed, call
from capq.net.leader import Poll, poll_brokers, rivalry
from capq.net.tls import broker_files
from capq.v1 import broker_pb2
from capq.v1.broker_pb2 import GetStatusResponse

CALL_S = 5.0
STORE_CALL_S = 120.0
STRAGGLERS_S = 0.5
MAX_NAMED = 10

_GONE = "the broker has stopped answering"
_METHODS = broker_pb2.DESCRIPTOR.services_by_name["BrokerService"].methods_by_name
# These wait for the store, and a change also for a silent frontend's session to end.
_STORE_METHODS = {"GetUsage", "SetTenant", "RemoveTenant", "CreateKey", "SetKey", "ListKeys"}


class Remote:
    """Makes blocking calls to the brokers at some addresses. A failure raises ClickException."""

    def __init__(self, addresses: str) -> None:
        self._addresses = broker_addresses(addresses)
        self._tls = broker_files(os.environ)

    def status(self, pool: str = "") -> GetStatusResponse:
        """Gets the leader's status, or a standby's if no leader answers."""
        answer: GetStatusResponse = self.call("GetStatus", pool=pool)
        return answer

    def watch(self, pool: str) -> Iterator[GetStatusResponse]:
        """Yields statuses until a call fails. Whenever a standby answers, it looks for the leader again."""
        while True:
            poll = self._poll()
            try:
                for answer in self._answers(poll.leader or min(poll.standbys), "WatchStatus", {"pool": pool}):
                    yield answer.status
                    if answer.status.standby:
                        break
                else:
                    raise click.ClickException(_GONE)
            except CallFailed as error:
                is_gone = error.status in (None, CANCELLED, UNAVAILABLE)
                raise click.ClickException(_GONE if is_gone else str(error)) from None
            time.sleep(1)

    def rivalry(self) -> str:
        """Gives a warning if several brokers lead."""
        return asyncio.run(rivalry(self._addresses, self._tls))

    def call(self, method: str, **fields: Any) -> Any:
        """Calls the leader, or a standby if no leader answers. Fields that are None are left out."""
        poll = self._poll()
        return self._call(poll, poll.leader or min(poll.standbys), method, fields)

    def change(self, method: str, **fields: Any) -> Any:
        """Makes a call that changes tenants or keys, and warns of the frontends that lack the change."""
        answer = self.call(method, **fields)
        if behind := answer.frontends_behind:
            from capq.cli.plain_text import printable

            more = f" and {len(behind) - MAX_NAMED:,} more" * (len(behind) > MAX_NAMED)
            cause = "these frontends are out of touch, and go on without the change until they are back"
            click.echo(f"Warning: {cause}: {printable(', '.join(behind[:MAX_NAMED]))}{more}", err=True)
        return answer

    def call_all(self, method: str, **fields: Any) -> Any:
        """Makes a call that standbys should hear too, and returns the leader's answer."""
        poll = self._poll(linger_s=STRAGGLERS_S)
        *others, last = [*poll.standbys, *poll.leaders.values()]
        for broker in others:
            with suppress(click.ClickException):
                self._call(poll, broker, method, fields)
        return self._call(poll, last, method, fields)

    def _poll(self, linger_s: float = 0.0) -> Poll:
        """Polls the brokers. Raises unless a leader or a standby answers."""
        poll = asyncio.run(poll_brokers(self._addresses, self._tls, CALL_S, linger_s=linger_s))
        if poll.leader or poll.standbys:
            return poll
        raise click.ClickException(
            f"no capq broker answers at {', '.join(self._addresses)} ({poll.why_no_leader()}).\n"
            f"--broker takes the gRPC address of `serve` or `broker`, by default on port {BROKER_PORT}. "
            "With TLS, it must match the broker's certificate, and CAPQ_BROKER_CA must be set."
        )

    def _call(self, poll: Poll, broker: BrokerAddress, method: str, fields: dict[str, Any]) -> Any:
        try:
            return list(self._answers(broker, method, fields))[-1]
        except CallFailed as error:
            cause = str(error)
            if broker in poll.standbys and error.status == UNAVAILABLE:
                cause = f"only standbys answer at {', '.join(self._addresses)}: {error}"
            elif error.status == UNIMPLEMENTED:
                cause = f"the broker at {broker.name} is too old for this command; upgrade it"
            raise click.ClickException(cause) from None

    def _answers(self, broker: BrokerAddress, method: str, fields: dict[str, Any]) -> Iterator[Any]:
        """Makes a call, and yields each answer as it comes. Raises CallFailed."""
        try:
            request = GetMessageClass(_METHODS[method].input_type)(**fields).SerializeToString()
        except UnicodeError:
            raise click.ClickException("an argument is not valid UTF-8") from None
        try:
            metadata = secret_metadata(os.environ.get("CAPQ_TOKEN"))
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        patience_s = STORE_CALL_S if method in _STORE_METHODS else CALL_S
        answers = call(broker, self._tls, method, request, metadata, patience_s)

        async def next_answer() -> bytes | None:
            return await anext(answers, None)

        with asyncio.Runner() as runner:
            while (answer := runner.run(next_answer())) is not None:
                yield GetMessageClass(_METHODS[method].output_type).FromString(answer)
