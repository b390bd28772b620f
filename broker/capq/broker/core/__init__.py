"""The broker as a state machine: it takes messages and the time, and says what to do. It has no I/O.

Everything goes in through a `Broker`, and comes out in the `Ready` of its `flush`. Whoever only looks reads
its `views`. The names below are all that the rest of capq may import from here.

Each of these uses only those below it:

    broker.py       the door
    views/          read-only copies of what is inside
    sessions.py     who may speak, and when their leases end; shares.py is for when they cannot
    notices.py      what they are all told
    writes.py       what is to be stored
    versions.py     which protocol they must speak
    arrivals.py     checks a request, and makes its lease; pins.py knows where stored answers are
    dispatcher.py   grants slots, and takes releases
    preemption.py   keeps the class `batch` out of the others' way
    running.py      the leases that hold a slot, or run on a fallback server
    devices/        which model has each device, and the actions that swap them
    waiting.py      the leases that have none, and their refusals
    queue/          who is offered a slot next
    history.py      the leases that have ended
    targets.py      the names under `models`, and the counts of their targets
    ledger.py       the records of sessions and leases
    placement/      where a request goes, and whether it should wait for a better place
    tenants/        limits and usage
    fleet/          pools and replicas, their health, and how many requests each may run
    histogram.py    counts of how long something took
"""

from capq.broker.core.broker import TICK_S, Broker, Ready
from capq.broker.core.devices.sleepers import Action, ActionKind, SleepState
from capq.broker.core.fleet.health import Probe
from capq.broker.core.histogram import BOUNDS_S, Histogram
from capq.broker.core.history import RECENT_LEASES, FinishedLease
from capq.broker.core.ledger import Link
from capq.broker.core.tenants.usage import MAX_SESSIONS_REMEMBERED, Reports, Spent, unstored_lines
from capq.broker.core.versions import ROSTER_NEED, protocol_needed
from capq.broker.core.views.fleet import FleetViews
from capq.broker.core.views.lag import Lag
from capq.broker.core.views.requests import Listing, Order, RequestQuery
from capq.broker.core.views.shapes import (
    BudgetView,
    FleetView,
    PoolView,
    ReplicaView,
    TargetView,
    TenantView,
)
from capq.broker.core.writes import StoreContents, Write

__all__ = [
    "BOUNDS_S",
    "MAX_SESSIONS_REMEMBERED",
    "RECENT_LEASES",
    "ROSTER_NEED",
    "TICK_S",
    "Action",
    "ActionKind",
    "Broker",
    "BudgetView",
    "FinishedLease",
    "FleetView",
    "FleetViews",
    "Histogram",
    "Lag",
    "Link",
    "Listing",
    "Order",
    "PoolView",
    "Probe",
    "Ready",
    "ReplicaView",
    "Reports",
    "RequestQuery",
    "SleepState",
    "Spent",
    "StoreContents",
    "TargetView",
    "TenantView",
    "Write",
    "protocol_needed",
    "unstored_lines",
]
