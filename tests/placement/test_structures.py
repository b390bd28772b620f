"""The fast structures against naive ones."""

import random
import statistics
import struct
from collections import Counter, OrderedDict

import pytest

from capq.broker.core.fleet.members import Replica
from capq.broker.core.placement.cache import holders
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache.model import DEPTHS, PAGE
from capq.broker.core.placement.cache.nodes import EMPTY, CacheEntry, Node
from capq.broker.core.placement.cache.tree import PrefixTree
from capq.broker.core.placement.ewma import SAMPLES, Distribution, Regression
from capq.broker.core.placement.rank import Rank
from capq.engines.engine import EngineFacts
from capq.protocol.messages import Acquire, FirstToken, Recall, Release, Running
from testbed.core.rig import Rig, prompt

BLOCK = 1 << 20  # so large that the page which each prompt wastes never evicts a block


def random_names(rng):
    return tuple(rng.choice("aab") for _ in range(rng.randint(1, 8)))


def blocks(names):
    return prompt(*[(name, BLOCK) for name in names])


class NaiveCache:
    """An LRU of single blocks, each named by its whole prefix."""

    def __init__(self):
        self.blocks = OrderedDict()

    def use(self, names):
        for length in range(len(names), 0, -1):
            self.blocks[names[:length]] = None
            self.blocks.move_to_end(names[:length])

    def cached(self, names):
        return sum(names[: n + 1] in self.blocks for n in range(len(names)))


@pytest.mark.parametrize("seed", range(10))
def test_the_cache_model_is_an_lru_of_blocks_that_evicts_tails_first(seed):
    rng, tree = random.Random(seed), PrefixTree()
    naive = {Rank(tree, Replica("r"), n, n): NaiveCache() for n in range(3)}
    for turn in range(300):
        names = random_names(rng)
        tip = tree.acquire(*blocks(names).values(), turn)
        match = Match(tip, 3)
        for rank, cache in naive.items():
            assert round(match.found(rank.cache).in_kv / BLOCK) == cache.cached(names)
        rank, cache = rng.choice(list(naive.items()))
        rank.cache.finish(rank.cache.start(tip, 25 * BLOCK, DEPTHS, turn), turn)
        tree.release(tip)
        cache.use(names)
        while len(cache.blocks) > 25:
            cache.blocks.popitem(last=False)


@pytest.mark.parametrize("seed", range(10))
def test_running_prompts_stay_cached_and_the_accounts_add_up(seed):
    rng, tree = random.Random(seed), PrefixTree()
    cache, running, size = Rank(tree, Replica("r"), 0, 0).cache, [], (20 if seed % 2 else 4) * BLOCK
    for turn in range(300):
        if rng.random() < 0.5 and running:
            entry = running.pop(rng.randrange(len(running)))
            cache.finish(entry, turn)
            tree.release(entry.tip)
        elif len(running) < 6:
            tip = tree.acquire(*blocks(random_names(rng)).values(), turn)
            running.append(cache.start(tip, size, 2 + turn // 40 % (DEPTHS - 1), turn))
        owned = Counter()
        for node in nodes(tree._tops):
            if owner := holders.find(node, cache.key):
                owned[owner] += node.size
                assert node.parent is None or holders.find(node.parent, cache.key)
        assert all(holders.find(entry.tip, cache.key) for entry in running)
        assert +Counter({entry: entry.size for each in cache.entries_at for entry in each}) == owned
        used = [sum(entry.size + PAGE for entry in each) for each in cache.entries_at]
        assert cache.entry_count == sum(1 for each in cache.entries_at for _ in each)
        assert [cache.used, *cache.used_at[1:]] == used
        assert cache.pinned == sum(entry.size for entry in running)
    cache.clear()
    for entry in running:
        cache.finish(entry, 0)
        tree.release(entry.tip)
    assert (tree.memory, cache.used, cache.pinned, tree._tops) == (0, 0, 0, {})
    assert not EMPTY


@pytest.mark.parametrize("seed", range(4))
def test_the_holders_of_a_node_behave_like_one_dict_in_order_of_use(seed):
    rng, node, expected = random.Random(seed), Node(None, b"", 0, 0, EMPTY, EMPTY), {}
    for _ in range(300):
        if (key := rng.randrange(1 + seed)) in expected and rng.random() < 0.6:
            holders.remove(node, expected.pop(key))
        else:
            entry = CacheEntry(None, key, node)
            assert holders.put(node, entry) is expected.pop(key, None)
            expected[key] = entry
        entries = list(expected.values())
        assert [*holders.oldest_first(node)] == [*holders.latest_first(node)][::-1] == entries
        assert (holders.count(node), holders.find(node, key), EMPTY) == (len(entries), expected.get(key), {})


def nodes(children):
    for node in children.values():
        yield node
        yield from nodes(node.children)


@pytest.mark.parametrize("seed", range(8))
def test_nonsense_from_a_client_breaks_nothing_and_leaks_nothing(seed):
    rng = random.Random(seed)
    rig = Rig([3, 3, 5], facts=EngineFacts(kv_tokens=20_000, ranks=2), memory=40_000).learn()
    odd = [0, 1, 900, 30_000, 60_000, 2**32 - 1 if seed % 2 else 9000]
    leases = []
    for number in range(1000, 1500):
        count = rng.randint(0, 5)
        fields = {
            "block_hashes": b"".join(rng.choice([b"a", b"b", b"c"]) * 8 for _ in range(count)),
            "block_ends": struct.pack(f"<{count}I", *rng.choices(odd, k=count)),
            "conversation": rng.randrange(4),
        }
        url, usage = (
            rng.choice(rig.urls),
            dict.fromkeys(["prompt_tokens", "cached_tokens", "output_tokens"], 0),
        )
        match rng.randrange(12):
            case 0:
                acquire = Acquire(number * 1000, rng.choice(["p", "gone"]), **fields)
                rig.says(Running(acquire, rng.choice([url, "http://gone"]), rng.randrange(3)))
                leases.append(acquire.lease)
            case 1:
                rig.says(Recall(Acquire(**fields), url, rng.randrange(3)))
            case 2:
                facts = EngineFacts(kv_tokens=rng.choice(odd), ranks=rng.randint(1, 2), started=str(number))
                rig.core.described(url, facts, rig.now)
            case 3 | 4 if leases:
                rig.says(FirstToken(rng.choice(leases), rng.choice([0.1, -1, float("nan"), float("inf")])))
            case 5 | 6 | 7 | 8 if leases:
                rig.release(leases.pop(rng.randrange(len(leases))), **{key: rng.choice(odd) for key in usage})
            case _:
                leases.append(rig.acquire(**fields))
                rig.explain(leases[-1])
        rig.wait(0.02)
    rig.says(*map(Release, leases))
    for replica in list(rig.index.ranks):
        assert all(
            not (rank.running or rank.context or rank.awaited or rank.cache.pinned)
            for rank in rig.index.ranks[replica]
        )
        rig.core._placement.forget(replica)
    rig.index.sweep()
    assert rig.index.tree.memory == 0


def test_the_index_keeps_to_its_budget_and_keeps_what_is_recent():
    rig = Rig([4, 4], memory=200_000)
    for number in range(2000):
        last = rig.serve((number, 600), ("question", 100), conversation=number + 1)
        assert rig.index.tree.memory < 200_000
    assert len(rig.index._homes) < 200
    assert rig.serve((1999, 600), ("question", 100), ("more", 50)) == last


def test_a_line_agrees_with_least_squares_and_ignores_noise():
    rng, line, flat = random.Random(1), Regression(), Regression()
    xs = [rng.uniform(0, 100) for _ in range(30)]
    ys = [5 + 0.3 * x + rng.gauss(0, 1) for x in xs]
    for x, y in zip(xs, ys, strict=True):
        line.add(x, y)
        flat.add(x, 5 + rng.gauss(0, 1))
    assert line.slope == pytest.approx(statistics.linear_regression(xs, ys).slope, rel=0.01)
    assert flat.slope == 0


def test_a_distribution_has_the_last_values():
    rng, distribution = random.Random(1), Distribution()
    values = [rng.random() for _ in range(3 * SAMPLES)]
    for value in values:
        distribution.add(value)
    assert distribution.share_over(0.3) == pytest.approx(sum(v >= 0.3 for v in values[-SAMPLES:]) / SAMPLES)
