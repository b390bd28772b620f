"""Says which protocol the settings need, and why a peer of another is refused."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Final, NamedTuple

from capq.config.pools import PoolConfig
from capq.config.schema import Config
from capq.protocol.messages import PROTOCOL


class ProtocolNeed(NamedTuple):
    """The oldest protocol that a frontend may speak, and the setting that makes it so."""

    protocol: int = 1
    setting: str = ""


ROSTER_NEED: Final = ProtocolNeed(4, "a tenant or key that is added at run time")


def protocol_needed(
    config: Config, pools: Mapping[str, PoolConfig], *, has_roster: bool = False
) -> ProtocolNeed:
    """Gives the need of the settings. `pools` have the run-time changes, which `config` lacks.

    A setting that older frontends would ignore must raise it here.
    """
    for name, pool in pools.items():
        if any(replica.device for replica in pool.replicas):
            return ProtocolNeed(5, f"`device` in `pools.{name}.replicas`")
    if has_roster:
        return ROSTER_NEED
    budgets = [f"tenants.{name}.budget" for name, tenant in config.tenants.items() if tenant.budget]
    for setting in (["issuers"] if config.issuers else budgets)[:1]:
        return ProtocolNeed(4, f"`{setting}`")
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
