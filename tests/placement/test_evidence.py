"""How what engines count corrects the cache model."""

import pytest

from capq.broker.observe.observer import Observer
from capq.engines.engine import EngineFacts, EngineLoad
from testbed.core.rig import Rig

CHAT_BYTES, CHAT_TOKENS = 40_000, 10_000
ROOM_FOR_THREE = EngineFacts(kv_tokens=31_000)


class Counting:
    """Sends chats one at a time to a rig, whose engines then count each as a hit or a miss."""

    def __init__(self, rig, counter="cached_tokens"):
        self.rig, self._counter = rig, counter
        self._counts = {url: {"prompt_tokens": 0, counter: 0} for url in rig.urls}
        for url in rig.urls:
            self.read(url)

    def serve(self, chat, *, is_hit, tokens=CHAT_TOKENS, **fields):
        url = self.rig.urls[where := self.rig.serve((chat, CHAT_BYTES), **fields)]
        self.count(url, tokens, tokens * is_hit)
        return where

    def count(self, url, tokens, cached):
        self._counts[url]["prompt_tokens"] += tokens
        self._counts[url][self._counter] += cached
        self.read(url)

    def read(self, url):
        self.rig.core.load_read(url, EngineLoad("/metrics", (0,), (0,), **self._counts[url]), self.rig.now)


def cached_tokens_expected(rig, chat):
    return rig.explain(rig.acquire((chat, CHAT_BYTES))).candidates[0].cached_tokens


def test_a_conversation_stays_beyond_the_kv_memory_until_there_is_evidence():
    rig = Rig([8] * 3, facts=ROOM_FOR_THREE)
    homes = {chat: rig.serve((chat, CHAT_BYTES)) for chat in range(30)}
    assert {chat: rig.serve((chat, CHAT_BYTES), ("more", 100)) for chat in reversed(homes)} == homes


@pytest.mark.parametrize("counter", ["cached_tokens", "offloaded_tokens"])
def test_counters_show_how_far_a_cache_reaches(counter):
    engines = Counting(rig := Rig([8], facts=ROOM_FOR_THREE), counter)
    for turn in range(4):
        for chat in range(5):
            engines.serve(f"of few {chat}", is_hit=turn > 0)
    for _ in range(3):
        for chat in range(10):
            engines.serve(f"of many {chat}", is_hit=False)
    assert cached_tokens_expected(rig, "of many 0") == 0
    assert cached_tokens_expected(rig, "of many 6") == CHAT_TOKENS


def test_nobody_waits_for_a_cache_that_never_hits():
    engines = Counting(rig := Rig([1, 1], facts=ROOM_FOR_THREE).learn())
    for _ in range(20):
        engines.serve("chat", is_hit=False, replica=rig.urls[0])
    rig.acquire(("other", 100), replica=rig.urls[0])
    assert rig.where(rig.acquire(("chat", CHAT_BYTES))) == 1


def test_counters_that_include_other_clients_are_not_believed():
    engines = Counting(rig := Rig([8], facts=ROOM_FOR_THREE))
    for _ in range(20):
        engines.serve("chat", is_hit=False, tokens=5 * CHAT_TOKENS)
    assert rig.pool.cache_accuracy is None
    assert cached_tokens_expected(rig, "chat") == CHAT_TOKENS


def test_a_prompt_that_the_engine_has_yet_to_count_is_judged_at_the_next_read():
    engines = Counting(rig := Rig([8], facts=ROOM_FOR_THREE))
    engines.serve("chat", is_hit=False)
    lease = rig.acquire(("chat", CHAT_BYTES))
    engines.read(rig.urls[0])
    rig.release(lease)
    engines.count(rig.urls[0], CHAT_TOKENS, 0)
    assert rig.pool.cache_accuracy == pytest.approx(0.5, abs=0.01)


def test_status_shows_how_well_hits_are_predicted():
    engines = Counting(rig := Rig([8], facts=ROOM_FOR_THREE))
    for is_hit in (False, True, True, False):
        engines.serve("chat", is_hit=is_hit)
    (pool,) = Observer(rig.core, lambda: rig.now).status().pools
    assert pool.cache_accuracy == pytest.approx(0.75, abs=0.01)
