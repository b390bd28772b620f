"""`capq forwarder`: the API of Scale's llm-engine forwarder, on capq's own broker and frontend.

    loading.py, settings.py   llm-engine's file and flags, checked
    pools.py                  the capq configuration that they stand for
    routes.py                 what each path does
    translation.py            one request: open the envelope, run an exchange, wrap the answer
    envelopes.py, events.py   the formats on either side
    hooks.py, callbacks.py    what follows an answer, and where it may go

The limit is the broker's: the service is a replica whose capacity is `max_concurrency`, with no queue.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from capq.forwarder.routes import Routes
from capq.forwarder.settings import Settings
from capq.frontend.http import Opener

if TYPE_CHECKING:
    from capq.frontend.worker import Worker


def opener(worker: Worker, settings: str) -> Opener:
    """Each worker calls this once, and then opens every request with the result."""
    return Routes(worker, Settings.model_validate_json(settings)).open
