"""Says which protocol the settings need, and why a peer of another is refused."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from capq.config.pools import PoolConfig
from capq.config.schema import Config
from capq.protocol.messages import PROTOCOL


class ProtocolNeed(NamedTuple):
    """The oldest protocol that a frontend may speak, and the setting that makes it so."""

    protocol: int = 1
    setting: str = ""


def protocol_needed(config: Config, pools: Mapping[str, PoolConfig]) -> ProtocolNeed:
    """Gives the need of the settings. `pools` have the run-time changes, which `config` lacks.

    A setting that older frontends would ignore must raise it here.
    """
    settings = chain(
        ["models"] if config.models else (),
        (f"pools.{name}.provider" for name, pool in pools.items() if pool.provider),
        (f"pools.{name}.models" for name, pool in pools.items() if pool.models),
        (f"tenants.{name}.models" for name, tenant in config.tenants.items() if tenant.models),
    )
    return next((ProtocolNeed(3, f"`{setting}`") for setting in settings), ProtocolNeed())


def why_refused(protocol: int, need: ProtocolNeed, *, is_frontend: bool) -> str:
    """Gives the cause in words, or nothing if the peer may have a session. Only frontends apply settings."""
    protocol = protocol or 1
    if protocol > PROTOCOL:
        cause = f"the caller speaks protocol {protocol}, and the broker only {PROTOCOL}"
        return f"{cause}; upgrade the brokers first"
    if is_frontend and protocol < need.protocol:
        cause = f"the frontend speaks protocol {protocol}, and {need.setting} needs {need.protocol}"
        return f"{cause}; upgrade the frontend, or remove that setting"
    return ""
