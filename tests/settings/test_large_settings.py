"""Settings at their limits, and as they are pasted."""

import json

import pytest

from capq.config.document import ConfigError
from capq.config.sources import EVERY_POOL, Override, Sources

MOST = 10_000


def load(tmp_path, text, *flags):
    (path := tmp_path / "capq.yaml").write_text(text, "utf-8")
    return Sources(path, flags=flags, environment={}).load()


def test_the_most_pools_and_tenants_load_with_a_flag_for_every_pool(tmp_path):
    pools = {f"model-{n}": {"capacity": 1} for n in range(MOST)}
    tenants = {f"team-{n}": {"pools": [f"model-{n}", "added-later"]} for n in range(MOST)}
    flag = Override(("pools", EVERY_POOL, "capacity"), "7", "--capacity")

    config = load(tmp_path, json.dumps({"pools": pools, "tenants": tenants}), flag)

    assert ({pool.capacity for pool in config.pools.values()}, len(config.tenants)) == ({7}, MOST)


def test_one_more_is_refused_with_the_limit(tmp_path):
    with pytest.raises(ConfigError, match="tenants: expected at most 10,000 entries"):
        load(tmp_path, json.dumps({"tenants": {f"team-{n}": {} for n in range(MOST + 1)}}))


def test_yaml_that_is_pasted_from_a_web_page_means_the_same(tmp_path):
    text = "pools:\n  chat:\n    capacity: 4\n    replicas:\n      - url: gpu-1:8000\n        zone: west\n"

    assert load(tmp_path, text.replace(" ", "\xa0")) == load(tmp_path, text)
    assert load(tmp_path, text.replace("west", "a\xa0b")).pools["chat"].replicas[0].zone == "a\xa0b"
