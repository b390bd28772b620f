"""Decides which client connections a worker serves, when there are more than it has room for.

One address may fill the room, since a gateway speaks for many clients. But then each newcomer from an address
that has fewer connections takes one of its seats.
"""

from __future__ import annotations

import resource
from itertools import islice
from typing import Final, Protocol

MAX_SURPLUS: Final = 1000
MIN_RESERVE: Final = 64
MAX_LOOKED_AT: Final = 100


class Seated(Protocol):
    peer: str

    @property
    def is_busy(self) -> bool: ...

    def abort_connection(self) -> None: ...


class Seats:
    def __init__(self) -> None:
        self.taken = 0
        self._by_peer: dict[str, dict[Seated, None]] = {}  # the oldest first
        self._most_of_a_peer: dict[Seated, None] = {}
        self.review()

    def review(self) -> None:
        """Shares out the process's descriptors, and finds the address that has most seats."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63)  # No limit may read as -1.
        reserve = min(max(MIN_RESERVE, limit // 16), limit // 2)  # for probes, files and the broker
        self.max_surplus = min(MAX_SURPLUS, limit // 4)  # These stay only to be told that there is no room.
        self.affordable = (limit - reserve - self.max_surplus) // 2  # Each needs one more, for a replica.
        self._most_of_a_peer = max(self._by_peer.values(), key=len, default={})

    def take(self, newcomer: Seated, configured: int) -> bool:
        """Seats a connection if it can, and says whether it did."""
        own = self._by_peer.get(newcomer.peer, {})
        if self.taken >= min(configured, self.affordable):
            if len(most := self._most_of_a_peer) < len(own) + 2:
                return False
            idle = (each for each in islice(most, MAX_LOOKED_AT) if not each.is_busy)
            loser = next(idle, next(reversed(most)))  # The newest has had the least work done for it.
            self.free(loser)
            loser.abort_connection()
        own[newcomer] = None
        self._by_peer[newcomer.peer] = own
        self._most_of_a_peer = max(self._most_of_a_peer, own, key=len)
        self.taken += 1
        return True

    def free(self, connection: Seated) -> None:
        if connection in (own := self._by_peer.get(connection.peer, {})):
            del own[connection]
            self.taken -= 1
            if not own:
                del self._by_peer[connection.peer]
