"""Session messages as plain values, so that the two state machines need no protobuf.

Each mirrors the message of the same name in `capq/v1/`, whose files explain its fields.
Defaults must equal protobuf's, since the codec leaves them out.
"""

from __future__ import annotations

from typing import Annotated, Final, NamedTuple

from msgspec import Meta, Struct

from capq.protocol.enums import Outcome, RefusalReason, ReplicaState

PROTOCOL: Final = 5  # Raise it when a frontend learns something that a broker or its settings may rely on.
HASH_BYTES: Final = 8
END_BYTES: Final = 4
MAX_BLOCKS: Final = 1024
UINT32_MAX: Final = (1 << 32) - 1
MAX_NAME_LENGTH: Final = 1024  # of a model, a tenant or a lease
BATCH_PRIORITY: Final = -2  # It uses only what others leave, and never ages upwards.
PRIORITIES: Final = {"batch": BATCH_PRIORITY, "low": -1, "normal": 0, "high": 1}
RESUMING_PRIORITY: Final = 1000  # It is so far above the rest that no waiter ages up to it.
CLIENT_LEFT: Final = 499  # Only the records show this status.
PREFILL: Final = "prefill"
DECODE: Final = "decode"

# Protobuf's ranges, for the messages that may travel without it.
Uint32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Uint64 = Annotated[int, Meta(ge=0)]
Int32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]


class Usage(NamedTuple):
    """The LLM tokens of one request, as a `Release` reports them."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Remarks(NamedTuple):
    """What a `Release` says besides its outcome and its usage."""

    continues: bool = False
    is_in_doubt: bool = False
    is_leaving: bool = False
    not_resumed: str = ""
    status: int = 0
    error: str = ""
    is_untaken: bool = False
    was_crowded_out: bool = False


NO_USAGE: Final = Usage(0, 0, 0)
NO_REMARKS: Final = Remarks()


LOST_STATES: tuple[int, ...] = (ReplicaState.DOWN, ReplicaState.EJECTED)


class Message(Struct, omit_defaults=True, gc=False):
    """The base of all messages. A sent one must not change, since an embedded broker gets that object."""


class Preference(Message):
    replicas: tuple[str, ...] = ()


class Acquire(Message):
    lease: Uint64 = 0
    pool: str = ""
    model: str = ""
    request_id: str = ""
    block_hashes: bytes = b""
    block_ends: bytes = b""
    streaming: bool = False
    max_tokens: Uint32 = 0
    conversation: Uint64 = 0
    pin: Uint64 = 0
    replica: str = ""
    exclude: tuple[str, ...] = ()
    waited_s: float = 0.0
    tokenless: bool = False
    prefer: tuple[Preference, ...] = ()
    tenant: str = ""
    priority: Int32 = 0
    prompt_bytes: Uint32 = 0
    generates: bool = False
    is_retry: bool = False
    sequences: Uint32 = 0
    doubted: str = ""
    knows_pin: bool = False
    splits: bool = False
    is_prefill: bool = False
    to_fallback: bool = False
    runs_alone: bool = False
    waits_out_stall: bool = False
    patience_s: float = 0.0
    target: Uint64 = 0
    has_next_target: bool = False
    max_wait_s: float = 0.0
    stays: bool = False
    key: str = ""
    body_bytes: Uint32 = 0
    is_preemptible: bool = False


class Running(Message):
    acquire: Acquire
    replica: str = ""
    rank: int = 0
    decoding: bool = False


class Recall(Message):
    acquire: Acquire
    replica: str = ""
    rank: int = 0


class Hello(Message):
    session: str = ""
    generation: int = 0
    name: str = ""
    frontend: bool = False
    wants_shares: bool = False
    shares: dict[str, int] = {}
    running: tuple[Running, ...] = ()
    waiting: tuple[Acquire, ...] = ()
    more: bool = False
    zone: str = ""
    protocol: int = 0
    learned_slots: dict[str, int] = {}
    is_compiled: bool = False
    key_digests: dict[int, int] = {}


class Beat(Message):
    number: int = 0
    active_replicas: tuple[str, ...] = ()
    silent_leases: tuple[int, ...] = ()
    is_leaving: bool = False


class FirstToken(Message):
    lease: Uint64 = 0
    after_s: float = 0.0


class Release(Message):
    lease: Uint64 = 0
    outcome: Outcome = Outcome.UNSPECIFIED
    prompt_tokens: Uint32 = 0
    cached_tokens: Uint32 = 0
    output_tokens: Uint32 = 0
    continues: bool = False
    is_in_doubt: bool = False
    is_leaving: bool = False
    not_resumed: str = ""
    status: Uint32 = 0
    error: str = ""
    is_untaken: bool = False
    was_crowded_out: bool = False
    serial: Uint64 = 0
    model: str = ""
    is_reported_later: bool = False


class ProviderLimits(Message):
    lease: int = 0
    retry_after_s: float = 0.0
    requests_left: float = 0.0
    requests_reset_s: float = 0.0
    tokens_left: float = 0.0
    tokens_reset_s: float = 0.0
    has_no_credit: bool = False
    refuses_key: bool = False


class Rejection(Message):
    request_id: str = ""
    pool: str = ""
    model: str = ""
    tenant: str = ""
    status: int = 0
    error: str = ""
    took_s: float = 0.0
    ago_s: float = 0.0


class UsageReport(Message):
    serial: int = 0
    tenant: str = ""
    pool: str = ""
    model: str = ""
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    key: str = ""
    ended_at: float = 0.0
    estimated_requests: int = 0
    was_released: bool = False
    spend: float = 0.0


class UsageQuery(Message):
    start: int = 0
    end: int = 0
    group_by: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    pools: tuple[str, ...] = ()


class UsageRow(Message):
    start: int = 0
    tenant: str = ""
    key: str = ""
    model: str = ""
    pool: str = ""
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0
    spend: float = 0.0


class UsageTable(Message):
    start: int = 0
    end: int = 0
    rows: tuple[UsageRow, ...] = ()


class UsageQuestion(Message):
    number: int
    query: UsageQuery


class UsageAnswer(Message):
    number: int
    table: UsageTable
    error: str = ""
    is_invalid: bool = False


class Checkpoint(Message):
    number: int = 0


class KeyShard(Message):
    number: int = 0
    digest: int = 0
    packed: bytes = b""


class Spending(Message):
    workers: int = 0
    spent: dict[str, float] = {}


class Pin(Message):
    key: int = 0
    replica: str = ""
    tenant: str = ""


class BatchProgress(Message):
    id: str = ""
    tenant: str = ""
    status: str = ""
    total: Uint32 = 0
    completed: Uint32 = 0
    failed: Uint32 = 0


class SharesHeld(Message):
    version: int = 0


class Goodbye(Message):
    pass


class Ack(Message):
    beat: int = 0
    broker: str = ""
    recovering: bool = False
    timeout_s: float = 0.0
    beat_s: float = 0.0
    recall: int = 0
    stored_serial: int = 0


class Grant(Message):
    lease: Uint64 = 0
    replica: str = ""
    rank: Uint32 = 0
    is_doubted: bool = False
    prefill_replica: str = ""
    prefill_rank: Uint32 = 0


class Preemption(Message):
    lease: int = 0


class Refusal(Message):
    lease: int = 0
    reason: RefusalReason = RefusalReason.UNSPECIFIED
    message: str = ""
    retry_after_s: float = 0.0
    rates: dict[str, str] = {}


class ReplicaInfo(Message):
    url: str = ""
    state: ReplicaState = ReplicaState.UNSPECIFIED
    headers: dict[str, str] = {}
    models: dict[str, str] = {}
    ranks: int = 0
    name: str = ""
    advertised_url: str = ""
    proxy: str = ""
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""
    tls_name: str = ""
    engine: str = ""
    lists_models: bool = False
    context_length: int = 0
    learned_slots: int = 0
    listings: dict[str, str] = {}
    is_evacuated: bool = False
    role: str = ""
    bootstrap_port: int = 0
    unsalted_routes: tuple[str, ...] = ()
    caches_nothing: bool = False
    told_capacity: int = 0
    lacking_routes: tuple[str, ...] = ()
    refuses_key: bool = False
    is_unheard: bool = False
    stalled_ranks: tuple[int, ...] = ()
    stalled_models: tuple[str, ...] = ()
    device: str = ""


class PoolRoute(Message):
    name: str = ""
    route_prefix: str = ""
    replicas: tuple[str, ...] = ()
    free_paths: tuple[str, ...] = ()
    allow_paths: tuple[str, ...] = ()
    aliases: dict[str, str] = {}
    max_waiting: int = 0
    retries: int = 0
    retry_budget: float = 0.0
    connect_timeout_s: float = 0.0
    queue_timeout_s: float = 0.0
    first_byte_timeout_s: float = 0.0
    gap_timeout_s: float = 0.0
    total_timeout_s: float = 0.0
    tunnel_timeout_s: float = 0.0
    protocol: str = ""
    application: str = ""
    fallback: str = ""
    when_down: str = ""
    affinity: str = ""
    retry_on: tuple[str, ...] = ()
    named_replicas: bool = False
    outside_router: str = ""
    outside_router_gets_body: bool = False
    outside_router_timeout_s: float = 0.0
    drained: bool = False
    discovering: bool = False
    trust_clients: bool = False
    stream_keep_alive_s: float = 0.0
    never_resumes: bool = False
    provider: bool = False
    models: tuple[str, ...] = ()


class TargetRoute(Message):
    key: int = 0
    pool: str = ""
    model: str = ""
    max_wait_s: float = 0.0
    weight: float = 0.0


class ModelRoute(Message):
    name: str = ""
    targets: tuple[TargetRoute, ...] = ()


class TenantInfo(Message):
    name: str = ""
    key_hashes: tuple[str, ...] = ()
    pools: tuple[str, ...] = ()
    priority: int = 0
    max_priority: int = 0
    cache_salt: int = 0
    max_concurrent: int = 0
    models: tuple[str, ...] = ()
    requests_per_minute: int = 0
    request_burst: int = 0
    tokens_per_minute: int = 0
    token_burst: int = 0
    budget_per: str = ""
    budget: float = 0.0
    budget_is_money: bool = False


class ModelPrice(Message):
    model: str = ""
    input: float = 0.0
    cached: float = 0.0
    output: float = 0.0


class Issuer(Message):
    issuer: str = ""
    audience: tuple[str, ...] = ()
    tenant_claim: str = ""
    jwks: str = ""
    ca: str = ""
    token_file: str = ""


class Routes(Message):
    pools: tuple[PoolRoute, ...] = ()
    tenants: tuple[TenantInfo, ...] = ()
    models: tuple[ModelRoute, ...] = ()
    prices: tuple[ModelPrice, ...] = ()
    issuers: tuple[Issuer, ...] = ()
    lacks_tenants: bool = False


class Shares(Message):
    version: int = 0
    tokens: dict[str, int] = {}


FrontendMessage = (
    Hello
    | Beat
    | Acquire
    | FirstToken
    | Release
    | Running
    | Recall
    | Pin
    | SharesHeld
    | Goodbye
    | UsageReport
    | Rejection
    | ProviderLimits
    | Checkpoint
    | UsageQuestion
    | BatchProgress
)
BrokerMessage = (
    Ack
    | Grant
    | Refusal
    | ReplicaInfo
    | Routes
    | Shares
    | KeyShard
    | Checkpoint
    | Spending
    | UsageAnswer
    | Preemption
)
