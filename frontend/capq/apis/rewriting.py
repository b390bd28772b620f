"""Writes a request anew, for a server that could not take it as its client sent it."""

from __future__ import annotations

import json
import re
from enum import Flag, auto
from typing import NamedTuple

from msgspec import Struct

from capq.apis import signatures
from capq.apis.editing import load_leniently
from capq.apis.errors import HttpError, malformed
from capq.apis.neutral import Inexpressible, Json, Part
from capq.apis.translation import TRANSLATIONS
from capq.apis.translation.portable import portable_chat
from capq.engines.provider import DEMANDING_FIELDS, SCHEDULING_FIELDS, TUNING_FIELDS

_NO_SUCH_ROUTE = (404, 405, 501)
_OF_REASONING = re.compile(r"signature|encrypted.content|reasoning_(content|details)|[.'\"`]reasoning['\"`]")
_LISTS_EFFORTS = re.compile(r"\b(low|medium|high)\b")
# On these routes the fields belong to the API, and not to an engine.
_OWN_FIELDS = {"/v1/messages": ("top_k",), "/v1/rerank": ("documents", "top_k")}
_PROMPT_FIELDS = ("messages", "system", "input")


class Quirk(Flag):
    """What a server has shown that it does not take."""

    NONE = 0
    CHAT_ONLY = auto()  # It lacks the request's API.
    NO_REASONING = auto()  # It refuses the reasoning in this conversation.
    NO_EFFORT = auto()  # Its model does not reason, so it refuses `reasoning_effort`.
    NO_SUCH_EFFORT = auto()  # It refuses only the level that this request asks for.
    NO_MAX_TOKENS = auto()  # It wants `max_completion_tokens` in place of that.


def quirk_in(status: int, message: str, route: str, *, is_translated: bool, is_abroad: bool) -> Quirk:
    """Finds in an error what the request could do without. `route` is the one that it was sent to.

    `is_abroad` says that its client may have written it for another server.
    """
    words = message.replace(route, "").lower()
    if status in _NO_SUCH_ROUTE and (translation := TRANSLATIONS.get(route)) and translation.limit:
        is_of_request = ("model" in words or "response" in words) and "support" not in words
        return Quirk.NONE if is_of_request else Quirk.CHAT_ONLY
    if status not in (400, 422) or not (is_translated or is_abroad):
        return Quirk.NONE
    if "max_tokens" in words and "max_completion_tokens" in words and "support" in words:
        return Quirk.NO_MAX_TOKENS
    if "reasoning_effort" in words:
        quirk = Quirk.NO_SUCH_EFFORT if _LISTS_EFFORTS.search(words) else Quirk.NO_EFFORT
        return quirk if is_translated else Quirk.NONE
    return Quirk.NO_REASONING if _OF_REASONING.search(words) else Quirk.NONE


class Rewritten(Struct):
    body: bytes = b""  # It is empty if the client's own will do.
    left_out: list[str] = []  # The fields that would have had an effect, and that the server lacks.
    # These are for the translation of the answer.
    settings: Json = {}  # The client's request, without its prompt.
    tools: dict[str, Part] = {}  # See `Chat.tools`.


class Rewrite(NamedTuple):
    """What one request needs for one server."""

    route: str
    quirks: Quirk
    is_for_provider: bool
    may_cross: bool  # Its conversation may have been served by another maker's model.

    def apply(self, data: bytes) -> Rewritten:
        """Takes a JSON object. Raises HttpError if that would lose its meaning."""
        try:
            return self._apply(load_leniently(data))
        except Inexpressible as lack:
            cause = f"this model's server has only chat completions, which cannot express {lack.subject}"
            raise HttpError(400, "not_expressible", cause) from None
        except ValueError:
            raise malformed("the body must be changed for its server, and capq cannot read it") from None

    def _apply(self, original: Json) -> Rewritten:
        request, quirks, result = original, self.quirks, Rewritten()
        is_translated = Quirk.CHAT_ONLY in quirks
        if Quirk.NO_REASONING in quirks:
            request = signatures.without_reasoning(request, None)
        elif self.may_cross and self.is_for_provider and not is_translated:
            request = signatures.without_reasoning(request, signatures.is_from_engine)
        elif self.may_cross or is_translated:
            request = signatures.without_reasoning(request, signatures.is_sealed)
        if is_translated:
            result.settings = {name: value for name, value in request.items() if name not in _PROMPT_FIELDS}
            request, result.tools, result.left_out = portable_chat(
                request, TRANSLATIONS[self.route], is_for_provider=self.is_for_provider
            )
        if Quirk.NO_MAX_TOKENS in quirks and "max_tokens" in request:
            request = _without(request, "max_tokens") | {"max_completion_tokens": request["max_tokens"]}
        if quirks & (Quirk.NO_EFFORT | Quirk.NO_SUCH_EFFORT) and "reasoning_effort" in request:
            request = _without(request, "reasoning_effort")
            result.left_out.append("reasoning_effort")
        if self.is_for_provider:
            request, tuning = _for_provider(request, () if is_translated else _OWN_FIELDS.get(self.route, ()))
            result.left_out += tuning
        if is_translated or request != original:
            result.body = json.dumps(request).encode()
        return result


def _for_provider(request: Json, own_fields: tuple[str, ...]) -> tuple[Json, list[str]]:
    """Gives a request without the fields of engines, and those among them that tune a model."""
    demanding = [name for name in DEMANDING_FIELDS if name in request and name not in own_fields]
    # A count of 0 asks for something too, as `prompt_logprobs` does.
    if name := next((each for each in demanding if request[each] or type(request[each]) is int), None):
        raise HttpError(400, "not_expressible", f"this model's provider cannot honour the field `{name}`")
    tuning = [name for name in TUNING_FIELDS if name in request and name not in own_fields]
    for name in (*SCHEDULING_FIELDS, *demanding, *tuning):
        request = _without(request, name)
    return request, tuning


def _without(request: Json, path: str) -> Json:
    name, _, inner = path.partition(".")
    if name not in request:
        return request
    if inner:
        return (
            request | {name: _without(request[name], inner)} if isinstance(request[name], dict) else request
        )
    return {key: value for key, value in request.items() if key != name}
