"""Decides a pool's replicas from the answers of its source. There is no I/O here.

A failure changes nothing: the last list stays, and probes take its dead replicas out of use.
New replicas always join at once, and others leave at once while the answer names one that is up.
An answer that would leave none up, such as an empty one, takes nothing away until it has lasted for the
grace time, or until the old replicas are all down anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_

from capq.broker.discovery.source import Found

FIRST_PROBES_S = 2.0  # A wholly new list gets this long to pass its probes before it is reported.

IsPassing = Callable[[str], bool | None]  # by replica key; None before the first probe has ended


class Membership:
    """Keeps the replicas of one source, and holds back an answer that would leave none up."""

    def __init__(self, known: Found, grace_s: float, now: float) -> None:
        self.replicas = known
        self.is_settled = bool(known)  # Until it is true, an empty pool may only mean no answer yet.
        self.trouble = ""
        self._grace_s = grace_s
        self._started_at = now
        self._answer: Found | None = None
        self._failure = ""
        self._doubted_since: float | None = None

    def answered(self, found: Found) -> None:
        self._answer, self._failure = found, ""

    def failed(self, cause: str) -> None:
        self._failure = cause

    def review(self, is_passing: IsPassing, now: float) -> None:
        answer, doubt = self._answer, ""
        if answer is not None and answer is not self.replicas:
            since = now if self._doubted_since is None else self._doubted_since
            if now - since < self._grace_s and self._would_leave_none(answer, is_passing):
                self.replicas, self._doubted_since = self.replicas | answer, since
                if not answer or now - since > FIRST_PROBES_S:
                    what = "no replica that is up" if answer else "no replica"
                    doubt = f"it names {what}, so the old ones stay for up to {self._grace_s:g} s"
            else:
                self.replicas, self._doubted_since = answer, None
        self.is_settled |= bool(self.replicas) or now - self._started_at >= self._grace_s
        self.trouble = self._failure or doubt

    def _would_leave_none(self, answer: Found, is_passing: IsPassing) -> bool:
        return not any(map(is_passing, answer)) and any(
            key not in answer and is_passing(key) is not False for key in self.replicas
        )


class Memberships:
    """A pool's sources, by the role of their replicas. A replica that two name takes the later role."""

    def __init__(self, roles: Iterable[str], known: Found, grace_s: float, now: float) -> None:
        self.by_role = {
            role: Membership(
                {key: each for key, each in known.items() if role in ("", each.role)}, grace_s, now
            )
            for role in roles
        }

    @property
    def replicas(self) -> Found:
        return reduce(or_, (each.replicas for each in self.by_role.values()))

    @property
    def is_settled(self) -> bool:
        return all(each.is_settled for each in self.by_role.values())

    @property
    def trouble(self) -> str:
        troubles = ((role, each.trouble) for role, each in self.by_role.items() if each.trouble)
        return "; ".join(f"{role}: {trouble}" if role else trouble for role, trouble in troubles)

    def review(self, is_passing: IsPassing, now: float) -> None:
        for each in self.by_role.values():
            each.review(is_passing, now)
