"""Says that the store fails or has been lost, what still works, and what to do."""

from __future__ import annotations

from collections.abc import Iterator

from capq.v1 import broker_pb2 as pb

# Words of SQLite's and PostgreSQL's errors, what they say of the store, and the advice.
_CONDITIONS = [
    (("is full", "no space", "quota"), "is full", "Make room on its disk."),
    (("is locked", "lock timeout"), "is locked", "End the transaction that another program has open on it."),
    (
        ("malformed", "not a database", "corrupt", "invalid page"),
        "is damaged",
        "Stop the broker, and restore a backup. capq never repairs or replaces a store.",
    ),
    (
        ("connect", "has not answered"),
        "is away",
        "Check that its server or its disk works, and that the broker can reach it.",
    ),
]
_LOST = "was emptied or replaced", "Stop the broker and restore a backup, or add the tenants and keys again."
_OTHERWISE = "cannot be used", "See to that cause. The broker tries again every second."


def store_findings(status: pb.GetStatusResponse) -> Iterator[pb.Finding]:
    store = status.store
    if not store.trouble:
        return
    cause = store.trouble.lower()
    known = ((name, advice) for words, name, advice in _CONDITIONS if any(each in cause for each in words))
    condition, advice = _LOST if store.is_lost else next(known, _OTHERWISE)
    text = f"The store {store.place} {condition}: {store.trouble.rstrip('.')}."
    if waiting := store.unstored_requests:
        text += f" The usage of {waiting:,} request{'s' * (waiting != 1)} waits to be stored."
    advice += f" {_what_works(status)}"
    yield pb.Finding(suspect=pb.SUSPECT_STORE, subject=store.place, text=text, advice=advice, severe=True)


def _what_works(status: pb.GetStatusResponse) -> str:
    if status.standby:
        return "If this broker is elected meanwhile, it will know neither budgets nor run-time keys."
    if status.store.is_lost:
        return "Until then, only the keys of the configuration work."
    if status.store.is_unread:
        return (
            "The broker has not read it, so requests that need a budget or a run-time key get 503. "
            "The others are served, and frontends keep their usage."
        )
    return (
        "Meanwhile requests are served, keys and budgets hold, and frontends keep the usage. "
        "Reports, and changes of tenants and keys, may fail."
    )
