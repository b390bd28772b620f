"""capq with perfect knowledge of what each engine has cached, which is the most that KV events could give."""

from unittest.mock import patch

from capq.broker.core.placement.cache.hits import Found, Hits
from capq.broker.core.placement.cache.match import Match
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.sim.broker_router import BrokerRouter
from capq.sim.replay import Replay
from capq.sim.score import LatencyTarget, score


def contest_with_perfect_knowledge(workload, fleet):
    """Each lookup in the cache model is answered by the engine. Its hit rates are the true ones."""
    router, turns = BrokerRouter(fleet), {}
    placement = router.driver.core._placement
    plan, start_match, modelled = placement.plan, Match.__init__, Match.found
    prompts = {}  # The turn of each match, by the match's id.

    def remember_turn(acquire, *rest):
        made = plan(acquire, *rest)
        turns[made.tip] = router._waiting[acquire.lease].turn
        return made

    def remember_prompt(match, tip, replicas):
        prompts[id(match)] = turns[tip]
        start_match(match, tip, replicas)

    def found(match, cache):
        engine = router.engines[router._numbers[cache._owner.replica.url]]
        in_kv, anywhere = (BYTES_PER_TOKEN * tokens for tokens in engine.hits(prompts[id(match)].blocks))
        if engine.waiting:  # The model knows of prompts that the engine has yet to start on.
            in_kv = max(in_kv, min(modelled(match, cache).in_kv, match.pinned(cache)))
        return Found(in_kv, max(0, anywhere - in_kv), 1)

    def true_rates(hits, *_):
        if not fleet[0].host_tokens:
            hits.rates[1:], hits.depths = [0.0] * (len(hits.rates) - 1), 2

    with (
        patch.object(placement, "plan", remember_turn),
        patch.multiple(Match, __init__=remember_prompt, found=found),
        patch.object(Hits, "saw", true_rates),
    ):
        return score(Replay(router, fleet).run(workload), LatencyTarget())
