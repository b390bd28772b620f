"""What a replica has room for, where one count of slots does not tell.

A room is the part of a replica that runs one model. Most replicas are a single room, with nothing to count
but slots. Ollama and llama.cpp's router have one for each model, and llama.cpp's slots may share one context.
Such replicas run few requests, so all is worked out from their leases, and no count can fall out of step.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Final

from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.work import TEMPLATE_BYTES, Work
from capq.protocol.messages import Acquire

OPEN_ENDED_PART: Final = 1 / 8  # An answer with no limit is expected to take this part of a shared context.


def room_of(replica: Replica, model: str) -> str:
    """Names the room that runs a model, which may have several names."""
    facts = replica.facts
    if not facts.runs_models_apart:
        return ""
    return facts.rooms[model].name if model in facts.rooms else model


def has_loaded(replica: Replica, model: str) -> bool:
    """Says whether a request for a model would load nothing."""
    return not model or replica.loaded_models is None or room_of(replica, model) in replica.loaded_models


def is_open(replica: Replica, model: str) -> bool:
    """Says whether it is a model's turn: it is loaded and need not make way, or it is next and may load."""
    if replica.loaded_models is None or not (room := room_of(replica, model)):
        return True
    if room in replica.loaded_models:
        return not replica.next_room or room != next_to_evict(replica)
    # llama.cpp's router would evict a model in mid-answer.
    return room == replica.next_room and not ((last := next_to_evict(replica)) and works_in(replica, last))


def most_loaded(replica: Replica) -> int:
    """Says how many models fit at once. It is zero until an engine that does not tell has evicted one."""
    return replica.facts.most_loaded or replica.seen_most_loaded


def next_to_evict(replica: Replica) -> str:
    """Names the room that loading another would evict, if any."""
    loaded = replica.loaded_models or ()
    return loaded[0] if 0 < most_loaded(replica) <= len(loaded) else ""


def works_in(replica: Replica, room: str) -> list[Work]:
    return [work for work in replica.leases.values() if room_of(replica, work.model) == room]


def obstacle(replica: Replica, model: str, acquire: Acquire, bytes_per_token: float) -> str | None:
    """Names the room in which a request must end before this one may start. It is None if there is room."""
    if not (works := works_in(replica, room := room_of(replica, model))):
        return None
    if sum(work.slots for work in works) >= _slots(replica, room, replica.room_limit):
        return room
    if room in replica.shared_contexts:
        told = replica.facts.rooms.get(room)
        context = told.context_length if told else replica.facts.context_length
        acquires = (acquire, *(work.acquire for work in works))
        if sum(_tokens(each, context, bytes_per_token) for each in acquires) > context:
            return room
    return None


def grows_by_model(replica: Replica) -> bool:
    """Says whether its limiter counts for each model. A configured capacity is for all of them together."""
    facts = replica.facts
    return facts.runs_models_apart and len(facts.models) > 1 and not replica.limiter.configured


def total(replica: Replica, slots_each: int) -> int:
    """Adds up the slots of the models that are loaded or in use."""
    if not grows_by_model(replica):
        return slots_each
    rooms = {*(replica.loaded_models or ()), *_works_by_room(replica)}
    return sum(_slots(replica, room, slots_each) for room in rooms) or slots_each


def fullest(replica: Replica) -> Collection[Work]:
    """Gives the requests that the replica's limiter bounds: those of its fullest room, the oldest first."""
    if not grows_by_model(replica):
        return replica.leases.values()
    return max(_works_by_room(replica).values(), key=len, default=[])


def slots_beside(replica: Replica, work: Work) -> int:
    """Counts the slots in use that the replica's limiter would count together with a request's."""
    if not grows_by_model(replica):
        return replica.slots_used
    return sum(each.slots for each in works_in(replica, room_of(replica, work.model)))


def note_loaded(replica: Replica, told: frozenset[str] | None, told_before: frozenset[str] | None) -> None:
    """Takes the engine's list of loaded models. Those that leases are loading may not be on it yet."""
    if told is None:
        replica.loaded_models = None
        return
    rooms = {room_of(replica, model) for model in told} | _works_by_room(replica).keys() - {""}
    if told_before and told_before - told and rooms - told_before:  # One has gone, and another has come.
        replica.seen_most_loaded = len(told_before)
    if replica.seen_most_loaded:
        replica.seen_most_loaded = max(replica.seen_most_loaded, len(told))
    known = [room for room in replica.loaded_models or () if room in rooms]
    _keep_latest(replica, [*sorted(rooms.difference(known)), *known])


def note_used(replica: Replica, model: str) -> None:
    """Notes that a request for a model is sent, which loads it and may evict another."""
    if replica.loaded_models is not None and (room := room_of(replica, model)):
        _keep_latest(replica, [*(each for each in replica.loaded_models if each != room), room])


def _keep_latest(replica: Replica, rooms: list[str]) -> None:
    replica.loaded_models = tuple(rooms[-most_loaded(replica) :])


def _works_by_room(replica: Replica) -> dict[str, list[Work]]:
    by_room = defaultdict(list)
    for work in replica.leases.values():
        by_room[room_of(replica, work.model)].append(work)
    return by_room


def _slots(replica: Replica, room: str, slots_each: int) -> int:
    told = replica.facts.rooms.get(room)
    return min(told.slots, slots_each) if told else slots_each


def _tokens(acquire: Acquire, context: int, bytes_per_token: float) -> float:
    """Estimates the most of a shared context that a request will take."""
    if acquire.runs_alone:
        return math.inf
    output = (acquire.max_tokens or OPEN_ENDED_PART * context) if acquire.generates else 0
    return (acquire.prompt_bytes + TEMPLATE_BYTES) / bytes_per_token + max(1, acquire.sequences) * output
