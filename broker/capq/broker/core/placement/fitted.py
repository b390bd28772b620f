"""Every constant of placement that was fitted, with its unit.

Their source is `python -m benchmarks.routing.fit`, which tries each at other values on the fitting cases of
benchmarks/routing/cases.py. The benchmarks page reports other cases. A cost is in work, whose unit is the
prefill of one byte at a prompt's start. No constant is in seconds, so that all suit any hardware.
"""

from __future__ import annotations

from typing import Final

# The cost of a replica.

RECOMPUTE: Final = 4.0
"""Cost for each unit of a request's own prefill. That delays later requests too, which a wait does not."""
EVICTION: Final = 14.0
"""Cost for each byte that a request evicts, and that will be wanted again."""
DECODE: Final = 0.025
"""Cost for each byte of context that is being decoded there."""
REQUEST: Final = 50.0
"""Cost for each request that runs there."""
HOME_LOAD: Final = 1000.0
"""Cost that a conversation puts up with to stay where it is. Near-ties would scatter it otherwise."""
HOME_LOAD_PER_BYTE: Final = 0.1
"""More of that cost, for each byte of its prompt."""
COPIES: Final = 2.0
"""A prefix is copied until its share of the replicas is this many times its share of the requests."""

# The queue.

AGEING: Final = 10.0
"""How long a request lets cheaper ones pass, in its own prefills."""
LONGEST_HOLD: Final = 50.0
"""How long it is held for a busy engine, in its own prefills or the pool's mean, whichever is longer."""
LONGEST_HOLD_ANSWERS: Final = 10.0
"""The same in a pool without streams, in the mean time of its answers."""

# Conversations that outgrow the caches.

LOST_SHARE: Final = 0.3
"""The share of its prompt that a conversation must have lost, to have lost its place."""
HARMLESS_SHARE: Final = 0.05
"""The share of its prompt's size that it may evict of the residents, to get a place."""
HORIZON: Final = 1.0
"""How soon a resident must return for that to count, in prefills of all that its engine is running."""
LINE_AGEING: Final = 80.0
"""How long a conversation in line lets smaller ones pass, in its own prefills."""
USUAL_TURNOVER: Final = 0.015
"""The share of the engines' time that may go to changing residents while the line is short."""
