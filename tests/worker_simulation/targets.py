"""Adds to a scenario names with targets, a provider, servers that have only chat, budgets and batch work."""

from msgspec.structs import replace

from testbed.author import MESSAGES, OLLAMA, RESPONSES, VLLM
from tests.worker_simulation import scenario as plain
from tests.worker_simulation.scenario import (
    ALIAS,
    FIRST,
    MODEL,
    NO_CREDIT,
    RATE_LIMITED,
    SECOND,
    TGI,
    UNKNOWN,
    UNLISTED,
    WRONG_KEY,
    Build,
    Dice,
    Fault,
    ModelPlan,
    PoolPlan,
    ReplicaPlan,
    TargetPlan,
)

CLOUD, HOSTED, CANARY = "cloud", "hosted", "canary"
OVERFLOW, CANARIES, PROVIDERS, TRANSLATION = "overflow", "canaries", "providers", "translation"
THEMES = (OVERFLOW, CANARIES, PROVIDERS, TRANSLATION)
BATCH, BATCH_OVERFLOW = "batch", "batch and overflow"  # Batch work is drawn apart from all other themes.
LAST_DIGITS = (2, 4, 9)  # Of the seeds that get any of this.
_ASKED = {"assistant": ("assistant",), "claude-*": ("claude-small", "claude-large"), MODEL: (MODEL,)}


def _dice_of(seed):
    """These dice are apart from the scenario's own, so that each theme here meets each of those."""
    dice = Dice(f"targets {seed}")
    dice.theme = dice.choice(THEMES) if seed % 10 in LAST_DIGITS else None
    return dice


def themes_of(seed):
    themes = plain.theme_of(seed), _dice_of(seed).theme
    return (*themes, BATCH, *[BATCH_OVERFLOW] * (OVERFLOW in themes)) if seed % 9 == 6 else themes


def scenario_of(seed):
    scenario = _with_budgets(Dice(f"budgets {seed}"), _with_targets(seed), are_tight=seed % 8 == 2)
    return _with_batch(Dice(f"batch {seed}"), scenario) if BATCH in themes_of(seed) else scenario


def _with_batch(dice, scenario):
    """Fills a small, slow pool with batch work just before the other requests come."""
    replicas = [
        replace(each, capacity=1, event_gap_s=0.02) if each.pool == FIRST and not each.is_fallback else each
        for each in scenario.replicas
    ]
    requests = list(scenario.requests)
    for _ in range(dice.randint(2, 4)):
        like = dice.choice(scenario.requests)
        wish = replace(like.wish, question=f"Question {dice.randrange(10**6)}?", is_stream=dice.chance(0.15))
        batch = replace(like, wish=wish, is_batch=True, session="")
        batch = _following(dice, batch, len(requests), -min(like.starts_at, dice.uniform(0, 0.1)))
        requests.append(replace(batch, leaves_after_s=dice.uniform(0, 0.3)) if dice.chance(0.15) else batch)
    return replace(scenario, replicas=replicas, requests=requests)


def _with_budgets(dice, scenario, *, are_tight):
    """Under a tight budget all requests are one tenant's, so that they wait for each other's reservations."""
    if not scenario.tenants or not (are_tight or dice.chance(0.5)):
        return scenario
    amounts = (0, 30, 1000, 1000) if are_tight else (10**12,)
    tenants = {
        each: replace(each, budget=(dice.choice(["tokens", "spend", "spend"]), dice.choice(amounts)))
        for each in scenario.tenants
    }
    if are_tight:
        tenants = dict.fromkeys(tenants, tenants[scenario.tenants[0]])
    requests = [replace(each, tenant=tenants[each.tenant]) for each in scenario.requests]
    priced = dice.choice(["*", HOSTED, MODEL])
    return replace(scenario, tenants=list(dict.fromkeys(tenants.values())), requests=requests, priced=priced)


def _with_targets(seed):
    scenario, dice = plain.scenario_of(seed), _dice_of(seed)
    if not dice.theme:
        return scenario
    if dice.theme == PROVIDERS or dice.chance(0.35):
        scenario = _with_provider(dice, scenario)
    if dice.theme != TRANSLATION or dice.chance(0.5):
        scenario = _with_name(dice, _with_second_pool(dice, scenario))
    if dice.theme == TRANSLATION or dice.chance(0.25):
        scenario = _with_only_chat(dice, scenario)
    if dice.chance(0.15, OVERFLOW):
        scenario = _with_crowd(dice, scenario)
    if dice.chance(0.15, CANARIES):
        scenario = _with_later_turns(dice, scenario)
    return _with_rights(dice, scenario)


def _with_provider(dice, scenario):
    """One that has the fleet's own model may take over a stream, and gets requests that no name covers."""
    own = scenario.replicas[0].build
    has_own_model = own.engine != OLLAMA and dice.chance(0.3)
    build = replace(own, stores=False) if has_own_model else Build(VLLM, HOSTED, thinks=dice.chance(0.2))
    pool = PoolPlan(CLOUD, dice.chance(0.1), keeps_alive=dice.chance(0.08), is_provider=True)
    replicas = [
        ReplicaPlan(
            f"{CLOUD}-{number}",
            CLOUD,
            build,
            capacity=dice.choice([1, 8, 8]),
            known_as=plain.PROVIDER,
            dies_at=dice.uniform(0, 0.5) if dice.chance(0.04) else None,
            latency_s=dice.choice([0.002, 0.01]),
        )
        for number in range(dice.choice([1, 1, 1, 2]))
    ]
    requests = []
    for request in scenario.requests:
        fields = dice.choice([{}, {}, {"priority": 0}, {"cache_salt": "of-the-client"}])
        kind = dice.weighted({RATE_LIMITED: 4, NO_CREDIT: 1, WRONG_KEY: 1})
        fault = Fault(kind, dice.random()) if dice.chance(0.3) else None
        requests.append(replace(request, extra=request.extra | fields, provider_fault=fault))
    return replace(
        scenario, pools=[*scenario.pools, pool], replicas=scenario.replicas + replicas, requests=requests
    )


def _with_second_pool(dice, scenario):
    names = [pool.name for pool in scenario.pools]
    if SECOND in names or (CLOUD in names and dice.chance(0.6)):
        return scenario
    build = replace(scenario.replicas[0].build, model=CANARY if dice.chance(0.4, CANARIES) else MODEL)
    pool = PoolPlan(SECOND, dice.chance(0.1), keeps_alive=dice.chance(0.08))
    replicas = [
        ReplicaPlan(f"{SECOND}-{number}", SECOND, build, capacity=dice.choice([1, 2, 8]))
        for number in range(dice.choice([1, 2]))
    ]
    return replace(scenario, pools=[*scenario.pools, pool], replicas=scenario.replicas + replicas)


def _with_name(dice, scenario):
    name, has_weights = dice.choice(list(_ASKED)), dice.chance(0.15, CANARIES)
    pools = sorted(scenario.pools, key=lambda pool: pool.is_provider)
    if dice.chance(0.2, PROVIDERS):
        dice.shuffle(pools)
    targets = []
    for place, pool in enumerate(pools):
        model = scenario.model_of(pool.name)
        weights = [1, 1, 3, *([None, 0] if place > 1 else [])]
        target = TargetPlan(
            pool.name,
            None if model == name else ALIAS if model == MODEL and dice.chance(0.1) else model,
            max_wait=dice.choice([0, 0.05, 0.3]) if dice.chance(0.3, OVERFLOW) else None,
            weight=dice.choice(weights) if has_weights else None,
        )
        targets.append(target)
    requests = [
        replace(each, wish=replace(each.wish, model=dice.choice(_ASKED[name])))
        if each.wish.model == UNLISTED or dice.chance(0.9)
        else each
        for each in scenario.requests
    ]
    return replace(scenario, model=ModelPlan(name, tuple(targets)), requests=requests)


def _with_only_chat(dice, scenario):
    """A server may be unknown, an engine that never has the other APIs, or one too old to have them."""
    other = (
        UNKNOWN if scenario.replicas[0].build.engine == OLLAMA else TGI
    )  # TGI has none of Ollama's routes.
    kinds = {pool.name: dice.choice([None, None, UNKNOWN, other]) for pool in scenario.pools}
    shares = {pool.name: dice.choice([1, 1, 1, 0.5, 0.5 * (pool.name == FIRST)]) for pool in scenario.pools}
    split = {each.pool for each in scenario.replicas if each.role != "both"}
    replicas = []
    for replica in scenario.replicas:
        if dice.chance(shares[replica.pool]):
            keeps_kind = replica.known_as or replica.is_fallback or replica.pool in split
            known_as = replica.known_as if keeps_kind else kinds[replica.pool]
            build = replace(replica.build, is_chat_only=True, stores=False)
            replica = replace(replica, build=build, known_as=known_as)
        replicas.append(replica)
    requests = [
        replace(each, route=dice.choice([MESSAGES, RESPONSES]))
        if "background" not in each.extra and dice.chance(0.75)
        else each
        for each in scenario.requests
    ]
    return replace(scenario, replicas=replicas, requests=requests)


def _with_crowd(dice, scenario):
    """Makes the first pool small and slow, and sends it more requests, most of which meet no fault."""
    replicas = [
        replace(each, capacity=1, event_gap_s=0.04) if each.pool == FIRST and not each.is_fallback else each
        for each in scenario.replicas
    ]
    requests = list(scenario.requests)
    for _ in range(dice.randint(2, 6)):
        like = dice.choice(requests)
        wish = replace(like.wish, question=f"Question {dice.randrange(10**6)}?")
        requests.append(_following(dice, replace(like, wish=wish), len(requests), dice.uniform(0, 0.1)))
    return replace(scenario, replicas=replicas, requests=requests)


def _with_later_turns(dice, scenario):
    """A conversation is known by its opening, or by a header. With that, its opening may change."""
    requests = list(scenario.requests)
    for first in scenario.requests[:3]:
        wish = replace(first.wish, has_tools=True, has_history=not first.wish.has_history)
        if dice.chance(0.3):
            first = requests[first.number] = replace(first, session=f"session-{first.number}")
            wish = replace(wish, question=f"Question {dice.randrange(10**6)}?")
        later = replace(first, wish=replace(wish, is_json=False))
        requests.append(_following(dice, later, len(requests), dice.uniform(0, 0.6)))
    return replace(scenario, requests=requests)


def _following(dice, request, number, after_s):
    if dice.chance(0.7):
        request = replace(request, faults=(), errand_fault=None, provider_fault=None, leaves_after_s=None)
    return replace(request, number=number, starts_at=request.starts_at + after_s)


def _with_rights(dice, scenario):
    names, tenants = tuple(pool.name for pool in scenario.pools), {}
    for tenant in dict.fromkeys(scenario.tenants):
        pools = dice.choice([names, names, names, (), tenant.pools, names[1:]])
        models = dice.choice([("assistant", "claude-*"), ("claude-s*", MODEL)]) if dice.chance(0.2) else ()
        tenants[tenant] = replace(tenant, pools=pools, models=models)
    requests = [replace(each, tenant=tenants.get(each.tenant)) for each in scenario.requests]
    return replace(scenario, tenants=list(tenants.values()), requests=requests)
