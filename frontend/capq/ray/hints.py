"""Tells the broker where a request would be served best."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from ray.serve.request_router import PendingRequest, RunningReplica

from capq.apis import prompts
from capq.apis.body import body_of, model_name
from capq.protocol.acquires import NO_PROMPT, build_acquire
from capq.protocol.keys import key_of
from capq.protocol.messages import Acquire, PoolRoute, Preference, TenantInfo

PROMPT_FIELDS: dict[str, type | tuple[type, ...]] = {"messages": list, "prompt": (str, list), "input": str}


def url_of(replica: RunningReplica) -> str:
    return f"ray://{replica.replica_id.unique_id}"


def describe(request: PendingRequest, pool: str) -> Acquire:
    metadata, model, prompt = request.metadata, "", NO_PROMPT
    if body := _body(request):
        model = model_name(metadata.multiplexed_model_id or body.get("model"))
        with suppress(TypeError, ValueError, RecursionError):  # Arguments need not be JSON.
            prompt = prompts.describe(body_of(body), model)
            # A router never sees the answer, so it can report no first token and no response id.
            prompt.streaming, prompt.pin = False, 0
    conversation = key_of(metadata.session_id)
    return build_acquire(PoolRoute(pool), TenantInfo(), model, metadata.request_id, prompt, conversation)


def _body(request: PendingRequest) -> dict[str, Any] | None:
    """Finds the first argument that looks like an LLM request, or else the keyword arguments as one."""
    for argument in (*request.args, *request.kwargs.values(), request.kwargs):
        if isinstance(argument, dict):
            if _has_prompt(argument):
                return argument
        elif isinstance(argument, BaseModel) and _has_prompt(vars(argument)):
            return argument.model_dump(exclude_none=True, warnings=False)
    return None


def _has_prompt(fields: dict[str, Any]) -> bool:
    """Says whether a field holds a prompt. Types are checked, since `input` often names a large tensor."""
    return any(isinstance(fields.get(name), kind) for name, kind in PROMPT_FIELDS.items())


class Preferences:
    """Orders replicas as Ray does.

    With a multiplexed model, those that hold it come first, then those that hold the fewest models.
    Without one, those on this node come first, then those in this zone.
    """

    def __init__(self, replicas: Sequence[RunningReplica], *, node: str | None, zone: str | None) -> None:
        self._count = len(replicas)
        self._nearby = (
            *self._group(each for each in replicas if node and each.node_id == node),
            *self._group(each for each in replicas if zone and each.availability_zone == zone),
        )
        fewest = min((len(each.multiplexed_model_ids) for each in replicas), default=0)
        self._emptiest = self._group(each for each in replicas if len(each.multiplexed_model_ids) == fewest)
        self._holders: defaultdict[str, list[RunningReplica]] = defaultdict(list)
        for replica in replicas:
            for model in replica.multiplexed_model_ids:
                self._holders[model].append(replica)

    def for_model(self, model: str) -> tuple[Preference, ...]:
        if not model:
            return self._nearby
        holders = self._holders.get(model, [])
        return () if len(holders) == self._count else (*self._group(holders), *self._emptiest)

    def _group(self, replicas: Iterable[RunningReplica]) -> tuple[Preference, ...]:
        """Makes a preference for the replicas, unless they are all or none, which would change nothing."""
        urls = tuple(map(url_of, replicas))
        return (Preference(urls),) if 0 < len(urls) < self._count else ()
