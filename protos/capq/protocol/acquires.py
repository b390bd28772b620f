"""Builds an `Acquire`. The frontend, the Python client, Ray's router and the unary call all do so here."""

from __future__ import annotations

from typing import Final

from msgspec.structs import replace

from capq.protocol.enums import Outcome
from capq.protocol.messages import MAX_NAME_LENGTH, Acquire, PoolRoute, Release, TenantInfo

BYTES_PER_TOKEN: Final = 4  # Of a prompt's text, where no engine has counted its tokens.


class Prompt:
    """What a request's body says of its work. `Acquire` in session.proto explains the fields."""

    def __init__(
        self,
        block_hashes: bytes = b"",
        block_ends: bytes = b"",
        size: int = 0,
        generates: bool = False,
        streaming: bool = False,
        max_tokens: int = 0,
        conversation: int = 0,
        pin: int = 0,
        sequences: int = 0,
        has_choices: bool = False,
    ) -> None:
        self.block_hashes = block_hashes
        self.block_ends = block_ends
        self.size = size
        self.generates = generates
        self.streaming = streaming
        self.max_tokens = max_tokens
        self.conversation = conversation
        self.pin = pin
        self.sequences = sequences
        self.has_choices = has_choices  # It asks for several answers to one prompt.
        self.identity = 0  # It is the same for all turns of its conversation, and only for those.


NO_PROMPT: Final = Prompt()


def build_acquire(
    pool: PoolRoute, tenant: TenantInfo, model: str, request_id: str, prompt: Prompt, conversation: int = 0
) -> Acquire:
    """Applies the pool's and the tenant's settings. A `conversation` wins over the one in the prompt."""
    follows_prompt = pool.affinity != "client-address"
    return Acquire(
        pool=pool.name,
        model=pool.aliases.get(model, model),
        request_id=usable_name(request_id),
        block_hashes=prompt.block_hashes if follows_prompt else b"",
        block_ends=prompt.block_ends if follows_prompt else b"",
        streaming=prompt.streaming,
        max_tokens=prompt.max_tokens,
        conversation=conversation ^ tenant.cache_salt if conversation else prompt.conversation,
        pin=prompt.pin,
        tenant=tenant.name,
        priority=tenant.priority,
        prompt_bytes=prompt.size,
        generates=prompt.generates,
        sequences=prompt.sequences,
    )


def usable_name(name: str) -> str:
    """Cuts a name to the protocol's limit, and replaces what UTF-8 cannot encode."""
    name = name[:MAX_NAME_LENGTH]
    return name if name.isascii() else name.encode(errors="replace").decode()


def prefill_of(acquire: Acquire) -> Acquire:
    """Describes the lease on a split request's prefill replica. Its tenant pays for the other."""
    return replace(
        acquire,
        lease=acquire.lease + 1,
        tenant="",
        splits=False,
        is_prefill=True,
        streaming=False,
        doubted="",
    )


def is_free(acquire: Acquire, release: Release) -> bool:
    """Says whether a tenant pays nothing for a lease that has ended."""
    outcome = release.outcome
    return (
        release.continues
        or acquire.is_prefill
        or release.is_untaken
        or outcome is Outcome.UNREACHABLE
        or outcome is Outcome.REFUSED
    )
