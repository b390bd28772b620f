"""Says what a request's fields allow. A field that is not listed here keeps a text from being continued."""

from __future__ import annotations

import math
from collections.abc import Collection

from capq.apis.neutral import Json
from capq.apis.translation.translation import plain_name
from capq.frontend.resuming.plan import CannotResume

LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
MAX_STOP_CHARACTERS = 4096

_LASTING = frozenset(
    [
        # The prompt, which the proof covers.
        *("model", "messages", "prompt", "tools", "chat_template_kwargs", "reasoning_effort"),
        *("continue_final_message", "add_generation_prompt"),
        # These act on each token alone.
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "ignore_eos", "stop_token_ids"),
        # These are adjusted for the text so far, or act on a tool call, of which there is none yet.
        *("stop", "max_tokens", "max_completion_tokens", "min_tokens", "parallel_tool_calls"),
        # These do not touch the answer.
        *("stream", "stream_options", "cache_salt", "priority", "user", "metadata", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "session_id"),
    ]
)
"""The fields that mean the same whether the text so far is output or prompt."""

_IDLE: dict[str, list[object]] = {
    **{name: [1] for name in ("n", "best_of", "repetition_penalty")},
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
    **{name: [False] for name in ("logprobs", "echo", "background")},
    "seed": [-1],
    "include_reasoning": [True],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "truncation": ["disabled"],
}
"""The values at which other fields do nothing."""


def check_lasting(chat: Json, own_fields: Collection[str]) -> None:
    """Raises CannotResume unless each field keeps its meaning. `own_fields` do so on this engine."""
    for name, value in chat.items():
        is_idle = any(
            value == each and isinstance(value, bool) is isinstance(each, bool)
            for each in _IDLE.get(name, ())
        )
        lasts = name in _LASTING or name in own_fields or (name == "seed" and is_greedy(chat))
        if not (value is None or is_idle or lasts):
            raise CannotResume(f"a field may lose its meaning at the cut: {plain_name(name)}")


def is_greedy(request: Json) -> bool:
    return _sampling(request).get("temperature") == 0 or _sampling(request).get("top_k") == 1


def is_deterministic(request: Json) -> bool:
    return is_greedy(request) or _sampling(request).get("seed") not in (None, -1)


def stop_strings(chat: Json) -> list[str]:
    stops = chat.get("stop") or []
    texts = [str(each) for each in (stops if isinstance(stops, list) else [stops])]
    if sum(map(len, texts)) > MAX_STOP_CHARACTERS:
        raise CannotResume(f"its stop strings have over {MAX_STOP_CHARACTERS} characters")
    return texts


def with_less_to_write(chat: Json, tokens: int, default_limit: int | None) -> Json | None:
    """Takes the tokens that were written off the request's limits. It gives None if none would be left."""
    limits = {name: chat[name] for name in LIMITS if chat.get(name) is not None}
    if default_limit and not limits and chat.keys().isdisjoint(LIMITS):
        limits = {"max_tokens": default_limit}
    least = chat.get("min_tokens") or 0
    if not all(type(count) is int for count in (*limits.values(), least)):
        raise CannotResume("a limit on its tokens is no whole number")
    left = {name: limit - tokens for name, limit in limits.items() if limit > 0}
    if any(count <= 0 for count in left.values()):
        return None
    return chat | left | ({"min_tokens": max(0, least - tokens)} if least else {})


def tokens_left(chat: Json) -> float:
    """Gives the lowest limit of a request that `with_less_to_write` has made."""
    return min((chat[name] for name in LIMITS if (chat.get(name) or 0) > 0), default=math.inf)


def _sampling(request: Json) -> Json:
    options = request.get("options")  # Ollama's.
    return options if isinstance(options, dict) else request
