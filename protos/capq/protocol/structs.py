"""msgspec's structs are made in C, so the objects of each request are structs."""

from __future__ import annotations

from typing import TypeVar

from msgspec import Struct

S = TypeVar("S", bound=Struct)


def often_assigned(kind: type[S]) -> type[S]:
    """Makes assigning to a field as quick as for a plain class; msgspec's hook takes 2.5 times as long.

    The hook only tells the collector of a struct that was made from plain values and is later given an
    object. So such a struct must not be left in a reference cycle.
    """
    for name in ("__setattr__", "__delattr__"):
        setattr(kind, name, getattr(object, name))
    return kind
