"""Finds the replicas of pools, and lays them over the configuration.

Sources only record their answers. One loop applies those ten times a second, so a burst of changes costs
one rebuild of the fleet.

source.py          what a source gives; file.py, dns_records.py and endpoint_slices.py are the sources
membership.py      which replicas a pool has, after its source's answers and failures
registrations.py   the same for replicas that put themselves in a pool
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import anyio
from anyio.abc import TaskGroup

from capq.broker.core import FleetViews
from capq.broker.discovery.membership import Membership, Memberships
from capq.broker.discovery.registrations import Registrations
from capq.broker.discovery.source import Answers, DiscoveryError, with_role
from capq.broker.overlay import Overlay
from capq.config.discovery import DiscoveryConfig

REVIEW_S = 0.1

log = logging.getLogger(__name__)


def answers(settings: DiscoveryConfig, protocol: str) -> Answers:
    """Follows a file, DNS or Kubernetes. The imports are lazy, so that an unused source costs nothing."""
    if settings.file:
        from capq.broker.discovery.file import follow_file

        return follow_file(Path(settings.file), protocol, settings.interval)
    if settings.kubernetes:
        from capq.broker.discovery.endpoint_slices import follow_service

        return follow_service(settings.kubernetes)
    from capq.broker.discovery.dns_records import follow_dns

    return follow_dns(settings)


@dataclass
class _Followed:
    settings: DiscoveryConfig
    protocol: str
    members: Memberships | Registrations
    scope: anyio.CancelScope | None = None
    absent_since: dict[str, float] = field(default_factory=dict)  # For replicas with run-time changes.
    was_empty: bool = False


class Discovery:
    """Follows the source of each pool that has one."""

    def __init__(self, overlay: Overlay, fleet: FleetViews, apply_overlay: Callable[[], object]) -> None:
        self.troubles: dict[str, str] = {}  # Why each pool's source fails, if it does.
        self._overlay = overlay
        self._fleet = fleet
        self._apply_overlay = apply_overlay
        self._followed: dict[str, _Followed] = {}
        self._reviewed = asyncio.Event()
        self.follow_pools()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                self._review(tasks, monotonic())
                self._reviewed.set()
                self._reviewed.clear()
                await anyio.sleep(REVIEW_S)

    def follow_pools(self) -> None:
        """Starts and stops following sources, after the pools' settings have changed."""
        old, self._followed = self._followed, {}
        for name, pool in self._fleet.pool_settings().items():
            settings, protocol, was = pool.discovery, pool.protocol, old.get(name)
            if settings and was and (was.settings, was.protocol) == (settings, protocol):
                self._followed[name] = old.pop(name)
            elif settings:
                self._followed[name] = self._start(name, settings, protocol, was)
        for name in self.troubles.keys() - self._followed.keys():
            del self.troubles[name]
        for each in old.values():
            if each.scope:
                each.scope.cancel()
        self._overlay.keep_discovered(self._followed.keys())

    def registrations(self) -> dict[str, Registrations]:
        """Gives the registrations of each pool that takes them."""
        members = {name: each.members for name, each in self._followed.items()}
        return {name: each for name, each in members.items() if isinstance(each, Registrations)}

    async def until_applied(self) -> None:
        await self._reviewed.wait()

    def _start(self, name: str, settings: DiscoveryConfig, protocol: str, was: _Followed | None) -> _Followed:
        """Sets up a pool's source. Replicas found under earlier settings stay until the new one answers."""
        members: Memberships | Registrations
        if not settings.registration:
            members = Memberships(
                settings.by_role(), self._overlay.discovered(name), settings.grace, monotonic()
            )
        elif was and was.settings.registration and was.protocol == protocol:
            members = was.members
        else:
            members = Registrations(protocol, settings.grace, monotonic())
        return _Followed(settings, protocol, members)

    def _review(self, tasks: TaskGroup, now: float) -> None:
        has_changed = False
        for name, followed in self._followed.items():
            members = followed.members
            if isinstance(members, Registrations):
                members.review(now)
            else:
                members.review(self._is_passing, now)
                if not followed.scope:
                    followed.scope = anyio.CancelScope()
                    tasks.start_soon(_listen, followed, members, followed.scope)
            has_changed |= self._overlay.set_discovered(name, members.replicas, is_settled=members.is_settled)
            has_changed |= self._forget_changes(name, followed, now)
            self._report(name, followed)
        if has_changed:
            self._apply_overlay()

    def _is_passing(self, key: str) -> bool | None:
        replica = self._fleet.replica(key, monotonic())
        return replica.is_passing if replica else False

    def _forget_changes(self, name: str, followed: _Followed, now: float) -> bool:
        """Drops the changes to replicas that are long gone, so that a new pod does not inherit a drain."""
        absent = self._overlay.changed_but_absent(name) if not followed.members.trouble else []
        followed.absent_since = {key: followed.absent_since.get(key, now) for key in absent}
        gone = [key for key, since in followed.absent_since.items() if now - since >= followed.settings.grace]
        for key in gone:
            self._overlay.forget_change(name, key)
        return bool(gone)

    def _report(self, name: str, followed: _Followed) -> None:
        old_trouble, members = self.troubles.get(name), followed.members
        is_empty = members.is_settled and not members.replicas and not members.trouble
        if members.trouble and members.trouble != old_trouble:
            log.warning("Discovery for pool %r: %s", name, members.trouble)
        elif is_empty and not followed.was_empty:
            log.warning("Discovery for pool %r finds no replica", name)
        elif old_trouble and not members.trouble:
            log.info("Discovery for pool %r works again", name)
        self.troubles[name], followed.was_empty = members.trouble, is_empty


async def _listen(followed: _Followed, members: Memberships, scope: anyio.CancelScope) -> None:
    with scope:
        async with anyio.create_task_group() as tasks:
            for role, settings in followed.settings.by_role().items():
                tasks.start_soon(_listen_to, settings, followed.protocol, role, members.by_role[role])


async def _listen_to(settings: DiscoveryConfig, protocol: str, role: str, membership: Membership) -> None:
    while True:
        try:
            async with aclosing(answers(settings, protocol)) as source:
                async for found in source:
                    membership.answered(with_role(found, role))
        except DiscoveryError as error:
            membership.failed(str(error))
        except Exception as error:  # A fault in a source or its library must not stop the broker.
            if membership.trouble != (cause := f"it failed with {type(error).__name__}"):
                log.exception("Discovery failed unexpectedly")
            membership.failed(cause)
        await anyio.sleep(settings.interval)
