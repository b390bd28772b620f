"""What a seed stands for. All of it is drawn before the run, as plain values."""

from fnmatch import fnmatch
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from testbed.author import (
    CHAT,
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    SGLANG,
    VLLM,
    Wish,
    request_for,
    templates,
)
from testbed.author.requests import BILLING, GREEDY, SAMPLED, SEEDED, TOP_K

MODEL, ALIAS, UNLISTED = "toy", "nickname", "any-name"
FIRST, SECOND = "first", "second"
ENGINES = (VLLM, SGLANG, LLAMA_CPP, OLLAMA)
UNKNOWN, TGI, PROVIDER = "unknown", "tgi", "provider"  # What capq may take a server for, besides its engine.
TEMPLATES = (
    templates.EXACT,
    templates.CLOSES_THOUGHTS,
    templates.DROPS_THOUGHTS,
    templates.IGNORES_CONTINUING,
)

# These cut an answer.
DROP, EARLY_END, ERROR, ABORT, SILENCE, CRASH = "drop", "early end", "error", "abort", "silence", "crash"
# These come in place of one. A stale connection is one that is closed just as it is reused.
BUSY, BROKEN, REJECTED, STALE = "503", "500", "400", "stale"
NOT_FETCHED = "not fetched"  # It follows from the death of a prefill replica.
CROWDED = "crowded"  # It is what half of llama.cpp's 500s are: its shared context was full.
# Only a provider gives these.
RATE_LIMITED, NO_CREDIT, WRONG_KEY = OF_PROVIDERS = "429", "no credit", "401"
REFUSALS = (BUSY, REJECTED, *OF_PROVIDERS)  # The model has not run.
DRAIN = "drain"  # It is no fault: its replica is drained with --move, while that answer is slow.


THOUGHTS, DRAINS, OUTAGES, MODELS = "thoughts", "drains", "outages", "models"
PAIRS, MEMORY, STORES, FALLBACKS = "pairs", "memory", "stores", "fallbacks"
_THEMES = (THOUGHTS, DRAINS, OUTAGES, MODELS, PAIRS, MEMORY, STORES, FALLBACKS)


class Plan(Struct, frozen=True, repr_omit_defaults=True):
    pass


class Build(Plan, frozen=True):
    """All that a replica's answers depend on. These are the options of `Author`."""

    engine: str
    model: str = MODEL
    template: str = templates.EXACT
    thinks: bool = False
    parses_reasoning: bool = True
    swallows_brackets: bool = False
    stores: bool = False
    any_model: bool = False
    is_chat_only: bool = False


class ReplicaPlan(Plan, frozen=True):
    name: str
    pool: str
    build: Build
    capacity: int = 1000
    role: str = "both"
    is_fallback: bool = False
    known_as: str | None = None
    joins_at: float = 0.0
    dies_at: float | None = None
    is_noticed_late: bool = False  # The broker learns of its death only from a failed request.
    latency_s: float = 0.001
    event_gap_s: float = 0.005

    @property
    def url(self):
        return f"http://{self.name}:8000"

    @property
    def engine(self):
        """Its engine, as far as capq knows."""
        return self.known_as or self.build.engine

    @property
    def is_provider(self):
        return self.known_as == PROVIDER


class PoolPlan(Plan, frozen=True):
    name: str
    waits: bool = False
    resumes: bool = True
    keeps_alive: bool = False
    is_provider: bool = False

    @property
    def key(self):
        return f"key-for-{self.name}" if self.is_provider else None


class TargetPlan(Plan, frozen=True):
    pool: str
    model: str | None = None
    max_wait: float | None = None
    weight: float | None = None


class ModelPlan(Plan, frozen=True):
    name: str
    targets: tuple[TargetPlan, ...]


class TenantPlan(Plan, frozen=True):
    name: str
    pools: tuple[str, ...] = ()
    burst: int | None = None  # Of requests. No more are earned within a run.
    salt: str | None = None
    models: tuple[str, ...] = ()
    budget: tuple[str, int] | None = None  # Its unit and its amount.

    @property
    def key(self):
        return f"key-of-{self.name}"


class Fault(Plan, frozen=True):
    kind: str
    where: float = 0.0  # The part of the answer that comes before it.
    is_between_events: bool = False


class RequestPlan(Plan, frozen=True):
    number: int
    route: str
    wish: Wish
    starts_at: float
    tenant: TenantPlan | None = None
    extra: dict = {}  # Fields that no wish stands for.
    query: str = ""
    deadline_s: float | None = None
    leaves_after_s: float | None = None
    stalls_after_bytes: int | None = None
    faults: tuple[Fault | None, ...] = ()  # One for each try at its answer, in order.
    errand_fault: tuple[int, str] | None = None  # For the nth other call on its behalf, such as a prefill.
    provider_fault: Fault | None = None  # For its first try at a provider, in place of one of `faults`.
    session: str = ""  # It names its conversation in a header.
    is_batch: bool = False

    @property
    def conversation(self):
        return self.session or self.wish.question

    @property
    def may_ask(self):
        """Whether its tenant may ask for its model."""
        patterns = self.tenant.models if self.tenant else ()
        return not patterns or any(fnmatch(self.wish.model, each) for each in patterns)

    @property
    def document(self):
        return request_for(self.route, self.wish) | self.extra

    @property
    def chat(self):
        """The chat that means the same as its request, which is in Messages or Responses."""
        wish = replace(self.wish, is_penalized=False, hides_reasoning=False, wants_usage=True)
        if self.route == MESSAGES:
            system = "\n\n".join(each for each in wish.system if each != BILLING)
            sampling = SAMPLED if wish.sampling == SEEDED else wish.sampling
            wish = replace(wish, sampling=sampling, limit=wish.limit or 1000, is_json=False)
        else:
            system, wish = " ".join(wish.system), replace(wish, stop_strings=())
        return request_for(CHAT, replace(wish, system=(system,) if system else ())) | self.extra


class Scenario(Plan, frozen=True):
    pools: list[PoolPlan]
    replicas: list[ReplicaPlan]
    tenants: list[TenantPlan]
    requests: list[RequestPlan]
    body_memory: int | None
    model: ModelPlan | None = None  # The name under `models`.
    priced: str = ""  # The models whose every token costs 1.

    def model_of(self, pool):
        return next(each.build.model for each in self.replicas if each.pool == pool)

    def may_use(self, tenant, pool):
        if tenant and tenant.pools:
            return pool in tenant.pools
        return not (tenant and any(each.is_provider for each in self.pools if each.name == pool))

    def is_listed(self, request):
        return bool(self.model) and fnmatch(request.wish.model, self.model.name)

    def targets_of(self, request):
        """Lists where a request may go, with the name that a server there is to get."""
        asked = request.wish.model
        if self.is_listed(request):
            targets = [each for each in self.model.targets if each.weight != 0]
        else:
            meant = MODEL if asked == ALIAS else asked  # A provider gets only what it lists.
            pools = (pool for pool in self.pools if not pool.is_provider or self.model_of(pool.name) == meant)
            targets = [TargetPlan(pool.name) for pool in pools]
        return [
            replace(each, model=MODEL if (each.model or asked) == ALIAS else each.model or asked)
            for each in targets
            if self.may_use(request.tenant, each.pool)
        ]

    def is_shared(self, replica):
        """Says whether tenants with different salts may use a replica."""
        users = (each for each in self.tenants if self.may_use(each, replica.pool))
        return not replica.is_fallback and len({each.salt or each.name for each in users}) > 1

    def would_share_cache(self, replica, route):
        """Says whether nothing in a request on this route could keep those tenants apart."""
        is_unsalted = replica.engine in (OLLAMA, TGI) or (replica.engine, route) == (LLAMA_CPP, MESSAGES)
        return self.is_shared(replica) and is_unsalted

    def __str__(self):
        parts = [*self.pools, *self.replicas, self.model, *self.requests]
        return "\n".join([*map(repr, parts), f"body_memory={self.body_memory} priced={self.priced}"])


class Dice(Random):
    """Half of all seeds have a theme. It makes likely a few things that would else seldom meet."""

    def __init__(self, seed):
        super().__init__(seed)
        self.theme = self.choice(_THEMES) if self.random() < 0.5 else None

    def chance(self, share, *themes):
        return self.random() < (0.8 if self.theme in themes else share)

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]


def theme_of(seed):
    return Dice(seed).theme


def scenario_of(seed):
    dice = Dice(seed)
    build = _build(dice)
    names = [FIRST, SECOND] if dice.chance(0.25) else [FIRST]
    pools = [PoolPlan(name, dice.chance(0.25), dice.chance(0.93), dice.chance(0.08)) for name in names]
    replicas = [replica for pool in pools for replica in _replicas(dice, pool, build)]
    count = dice.weighted({1: 2, 2: 3, 3: 3, 4: 2, 6: 1, 10: 0.4})
    tenants = _tenants(dice, names, count, build) if dice.chance(0.6, OUTAGES) else []
    is_unlisted = build.engine == LLAMA_CPP and len(pools) == 1 and dice.chance(0.5, MODELS)
    spread_s = dice.choice([0.01, 0.3, 1.0])
    requests = [
        _request(dice, number, build, UNLISTED if is_unlisted else MODEL, spread_s, tenants)
        for number in range(count)
    ]
    return Scenario(
        pools, replicas, tenants, requests, dice.randint(500, 2500) if dice.chance(0.05, MEMORY) else None
    )


def _build(dice):
    engine = dice.weighted({VLLM: 4, SGLANG: 2.5, LLAMA_CPP: 2, OLLAMA: 1.5})
    engine = {MODELS: LLAMA_CPP, PAIRS: dice.choice([VLLM, SGLANG])}.get(dice.theme, engine)
    return Build(
        engine,
        template=dice.choice(TEMPLATES) if dice.chance(0.25, DRAINS) else templates.EXACT,
        thinks=dice.chance(0.25, THOUGHTS),
        parses_reasoning=engine == OLLAMA or dice.chance(0.7),
        swallows_brackets=engine == VLLM and dice.chance(0.4),
        stores=engine in (VLLM, SGLANG) and dice.chance(0.25, STORES),
    )


def _replicas(dice, pool, build):
    is_split = build.engine in (VLLM, SGLANG) and dice.chance(0.2, PAIRS, MEMORY)
    roles = ["decode" if is_split else "both"] * dice.weighted({1: 1, 2: 5, 3: 3})
    roles += ["prefill"] * (dice.choice([1, 1, 2]) if is_split else 0)
    has_outage = dice.chance(0.1, OUTAGES)
    replicas = []
    for number, role in enumerate(roles):
        replica = ReplicaPlan(
            f"{pool.name}-{number}",
            pool.name,
            _unlike(dice, build) if number and not is_split and dice.chance(0.15, MODELS) else build,
            capacity=dice.choice([1, 2, 8]),
            role=role,
            latency_s=dice.choice([0.0003, 0.002, 0.01]),
            event_gap_s=dice.choice([0.0, 0.004, 0.02]),
        )
        if number and dice.chance(0.35 if has_outage or replica.build != build else 0.08):
            replica = replace(replica, joins_at=dice.uniform(0.1, 1.5))
        elif has_outage or dice.chance({PAIRS: 0.15, FALLBACKS: 0.4}.get(dice.theme, 0.04)):
            dies_at = dice.choice([0.0, dice.uniform(0, 0.5)])
            replica = replace(replica, dies_at=dies_at, is_noticed_late=dice.chance(0.5))
        replicas.append(replica)
    if dice.chance(0.6 if has_outage else 0.2, FALLBACKS):
        hosted = Build(VLLM, "hosted", dice.choice(TEMPLATES), any_model=True)
        own = replace(build, any_model=True) if dice.chance(0.4) or build.engine == OLLAMA else hosted
        replicas.append(ReplicaPlan(f"{pool.name}-fallback", pool.name, own, is_fallback=True))
    return replicas


def _unlike(dice, build):
    """Gives a replica that differs from the rest of its pool in one way."""
    match "model" if dice.chance(0.3, MODELS) else dice.choice(["engine", "template"]):
        case "engine" if build.engine != OLLAMA:
            engine = dice.choice([each for each in ENGINES if each != build.engine])
            return replace(build, engine=engine, stores=False)
        case "template":
            return replace(
                build, template=dice.choice([each for each in TEMPLATES if each != build.template])
            )
    return replace(build, model="other")


def _tenants(dice, pools, count, build):
    """Most tenants send one request, so that their usage can be checked exactly."""
    if dice.chance(0.2, OUTAGES, FALLBACKS):
        return [TenantPlan("limited", burst=dice.randint(1, 3))] * count
    rights = [(), (), *((pool,) for pool in pools)]
    salt = "shared" if dice.chance(0.8 if build.engine in (LLAMA_CPP, OLLAMA) else 0.2) else None
    return [TenantPlan(f"tenant-{number}", dice.choice(rights), salt=salt) for number in range(count)]


def _request(dice, number, build, model, spread_s, tenants):
    routes = {CHAT: 3, COMPLETIONS: 1.2, MESSAGES: 2.5, RESPONSES: 2.5}
    route = dice.weighted(routes | ({OLLAMA_CHAT: 6, OLLAMA_GENERATE: 4} if build.engine == OLLAMA else {}))
    route = RESPONSES if dice.chance(0, STORES) or (dice.chance(0, MODELS) and dice.chance(0.4)) else route
    has_tools = dice.chance(0.3)
    wish = Wish(
        f"Question {dice.randrange(10**6)}?",
        ALIAS if dice.chance(0.2) else model,
        is_stream=dice.chance(0.85),
        sampling=dice.weighted({GREEDY: 3, TOP_K: 0.7, SEEDED: 1.3, SAMPLED: 5}),
        limit=dice.randint(2, 12) if dice.chance(0.3) else None,
        stop_strings=dice.choice([("User:",), ("User:", "e the"), ("oven",)]) if dice.chance(0.25) else (),
        system=dice.choice([(), (), ("Be brief.",), ("Be", "brief."), (BILLING, "Be", "brief.")]),
        has_tools=has_tools,
        has_history=has_tools and dice.chance(0.4),
        is_json=not has_tools and dice.chance(0.1),
        is_penalized=dice.chance(0.1),
        hides_reasoning=build.thinks and dice.chance(0.2),
        wants_usage=dice.chance(0.5),
        may_be_stored=dice.chance(0.4, STORES),
    )
    extra = {"background": True} if route == CHAT and dice.chance(0.08) else {}
    if dice.chance(0.05):
        extra["kv_transfer_params"] = {"remote_host": "from-the-client"}
    if dice.chance(0.05):
        extra["unheard_of"] = [1, {"é": None}]
    return RequestPlan(
        number,
        route,
        wish,
        starts_at=dice.uniform(0, spread_s),
        tenant=tenants[number] if tenants else None,
        extra=extra,
        query="?beta=true" if dice.chance(0.2) else "",
        deadline_s=dice.choice([0.005, 0.03, 0.06, 0.3])
        if dice.chance(0.25 if dice.theme == PAIRS else 0.1)
        else None,
        leaves_after_s=dice.expovariate(5) if dice.chance(0.3 if "background" in extra else 0.07) else None,
        stalls_after_bytes=dice.randrange(1500) if dice.chance(0.08) else None,
        faults=tuple(_fault(dice) for _ in range(dice.weighted({0: 2, 1: 6.5, 2: 1.3, 3: 0.2}))),
        errand_fault=(dice.randrange(4), dice.choice([DROP, BROKEN, SILENCE])) if dice.chance(0.08) else None,
    )


def _fault(dice):
    kinds = {DROP: 4, EARLY_END: 2, ERROR: 2, ABORT: 2, SILENCE: 0.7, CRASH: 1, DRAIN: 1}
    kind = (
        DRAIN
        if dice.chance(0, DRAINS)
        else dice.weighted(kinds | {BUSY: 0.6, BROKEN: 0.3, REJECTED: 0.4, STALE: 1.2})
    )
    where = dice.random() * (0.4 if dice.chance(0, THOUGHTS) else 1)
    return Fault(kind, where, dice.chance(0.5))
