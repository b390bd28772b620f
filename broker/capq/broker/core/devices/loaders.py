"""A replica that loads models on demand, as Ollama and llama.cpp's router do.

A request loads its model, and the engine evicts the one that was asked for longest ago. So a swap needs no
action: the stalest model gets no more requests, and once it is idle the next one's are let in.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Final

from capq.broker.core.devices.device import Device, Resident
from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.states import States
from capq.broker.core.fleet.work import Work

USUAL_LOAD_S: Final = 3.0


class LoadedModel(Resident):
    """One model of a replica that loads them on demand, whether or not it is loaded now."""

    def __init__(self, device: Device, replica: Replica, room: str) -> None:
        super().__init__(device, replica, USUAL_LOAD_S, 0.0)
        self.room = room
        self.is_loading = False  # Its first request has yet to be answered.

    def works(self) -> Collection[Work]:
        return rooms.works_in(self.replica, self.room)


class Loader(Device):
    """The device that such a replica is for its models."""

    def __init__(self, replica: Replica, states: States) -> None:
        super().__init__()
        self._replica = replica
        self._states = states
        self._models: dict[str, LoadedModel] = {}

    def resident(self, model: str) -> LoadedModel:
        room = rooms.room_of(self._replica, model)
        if room not in self._models:
            self._models[room] = LoadedModel(self, self._replica, room)
        return self._models[room]

    def serves(self, resident: Resident) -> bool:
        assert isinstance(resident, LoadedModel)
        return self.has(resident) and rooms.is_open(self._replica, resident.room)

    def has(self, resident: Resident) -> bool:
        assert isinstance(resident, LoadedModel)
        return rooms.has_loaded(self._replica, resident.room)

    def holder(self) -> Resident | None:
        room = rooms.next_to_evict(self._replica)
        return self.resident(room) if room else None

    def others_in_place(self) -> int:
        return 0 if rooms.most_loaded(self._replica) else len(self._replica.loaded_models or ())

    def granted(self, resident: LoadedModel, now: float) -> None:
        """Ends the swap, if this is the request that loads the next model."""
        if resident is self.next:
            resident.awake_since, resident.is_loading = now, True
            self.next, self._replica.next_room = None, ""

    def answered(self, resident: LoadedModel, now: float, *, is_first_token: bool) -> None:
        """Learns the time to load. A whole answer would show its own length too."""
        if resident.is_loading:
            if is_first_token:
                resident.wake.add(now - resident.awake_since)
            resident.awake_since, resident.is_loading = now, False

    def step(self, now: float) -> bool:
        replica, following = self._replica, self.next
        room = following.room if isinstance(following, LoadedModel) else ""
        if room != replica.next_room:
            replica.next_room = room
            self._states.pending().roomier.update(dict.fromkeys(replica.pools))
        return bool(room)
