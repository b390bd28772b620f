"""What brokers and their callers say about who leads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

BROKER_ID = "capq-broker-id"  # trails each health check: it tells two brokers from two addresses of one


def broker_id(trailers: Iterable[Any] | None) -> str:
    return next((str(value) for key, value in trailers or () if key == BROKER_ID), "")


def rivalry(leaders: Mapping[str, str]) -> str:
    """From the gRPC targets of those that lead, by their ids. Empty if all is well."""
    names = sorted(target.removeprefix("ipv4:").removeprefix("ipv6:") for target in leaders.values())
    if len(names) < 2:
        return ""
    return (
        f"The cap does not hold: {len(names)} brokers lead at once, {' and '.join(names)}. "
        "Give all the same --elect."
    )


def who_leads(leader: str, election_trouble: str) -> str:
    """As a standby knows it."""
    if election_trouble:
        return f"the election cannot be held: {election_trouble}"
    return f"{leader} leads" if leader else "no broker leads yet"
