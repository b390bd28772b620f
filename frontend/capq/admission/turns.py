"""How long a request waits at each target, once one of them has kept it waiting too long.

That target is not given up, since the others may be full too. The request waits at each in turn, and keeps
its place in every queue, until one serves it. The turns get longer, so that it costs the broker little.
"""

from __future__ import annotations

from typing import Final

from capq.session.routes import Target

FIRST_TURN_S: Final = 0.5
LONGEST_TURN_S: Final = 8.0


class Turns:
    def __init__(self) -> None:
        self._left: list[Target] = []  # For their waits, in that order.
        self._turn_s = FIRST_TURN_S

    def overflowed(self, target: Target) -> None:
        if any(each is target for each in self._left):
            self._turn_s = min(LONGEST_TURN_S, 1.5 * self._turn_s)
        else:
            self._left.append(target)

    def wait_at(self, target: Target, later: tuple[Target, ...]) -> tuple[float, bool]:
        """Gives the longest wait at a target, or 0 for no limit, and whether to stay though it looks longer.

        It stays at one target in each round. Else it might go round without ever waiting.
        """
        in_round = [each for each in self._left if each is target or any(each is other for other in later)]
        own_s = target.listed.max_wait_s if target.listed else 0.0
        if not in_round:
            return own_s, False
        is_new = not any(each is target for each in in_round)
        return own_s if is_new and own_s else self._turn_s, in_round[0] is target
