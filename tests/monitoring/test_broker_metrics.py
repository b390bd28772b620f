"""The text of the broker's metrics, as a scraper reads it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from capq.broker.core import Probe
from capq.broker.observe.exposition import SUBJECTS_AT_ONCE
from capq.broker.observe.metrics import metrics_text
from capq.broker.observe.observer import Observer
from capq.broker.store.keeper import Keeper
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import FirstToken, Release
from testbed.core.stage import POOL, A, B, BrokerStage


def scrape(stage, observer=None):
    """Values by name and label values, with the labels in alphabetical order."""
    text = b"".join(metrics_text(observer or Observer(stage.core, lambda: stage.now))).decode()
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_the_values_are_the_ledgers():
    stage = BrokerStage({A: 2, B: 3})
    stage.core.configure_tenants({"search": TenantConfig()}, stage.now)
    stage.probe(B, Probe.FAILED, times=3)
    peer = stage.hello("worker")
    peer.asks(*range(6), tenant="search")
    stage.wait(2)
    peer.says(FirstToken(0, 0.5), Release(0, Outcome.SERVED, prompt_tokens=100, cached_tokens=60))

    seen = scrape(stage)

    expected = {
        ("capq_broker_leader",): 1,
        ("capq_pool_in_flight", POOL): 2,
        ("capq_pool_waiting", POOL): 3,
        ("capq_pool_capacity", POOL): 2,
        ("capq_pool_grants_total", POOL): 3,
        ("capq_pool_wanted_replicas", POOL): 4,
        ("capq_pool_replicas", POOL, "up"): 1,
        ("capq_pool_replicas", POOL, "down"): 1,
        ("capq_pool_queue_wait_seconds_bucket", "1.0", POOL): 2,
        ("capq_pool_queue_wait_seconds_bucket", "+Inf", POOL): 3,
        ("capq_replica_up", B): 0,
        ("capq_replica_cached_tokens_total", A): 60,
        ("capq_replica_time_to_first_token_seconds_count", A): 1,
        ("capq_tenant_in_flight", "search"): 2,
        ("capq_tenant_waiting", "search"): 3,
        ("capq_tenant_prompt_tokens_total", "", "search"): 100,
    }
    assert {key: seen[key] for key in expected} == expected


def test_a_tenant_with_a_budget_has_its_limit_and_what_it_has_spent():
    stage = BrokerStage({A: 2})
    tenants = {"search": TenantConfig(budget={"tokens": 1000}), "batch": TenantConfig()}
    stage.core.configure_tenants(tenants, stage.now)
    peer = stage.hello("worker")
    peer.asks(0, tenant="search")
    peer.says(Release(0, Outcome.SERVED, prompt_tokens=100, output_tokens=20))

    assert {key: value for key, value in scrape(stage).items() if "budget" in key[0]} == {
        ("capq_tenant_budget_limit", "month", "search", "tokens"): 1000,
        ("capq_tenant_budget_spent", "month", "search", "tokens"): 120,
    }


@pytest.mark.anyio
async def test_only_a_broker_with_a_store_tells_whether_that_works(tmp_path):
    stage = BrokerStage({A: 2})
    observer = Observer(stage.core, lambda: stage.now)
    assert ("capq_store_up",) not in scrape(stage, observer)

    (file := tmp_path / "store.db").write_text("This is no database. " * 100)
    keeper = observer.keeper = Keeper(str(file), tmp_path, stage.core, lambda: None, lambda: None)
    await keeper.catch_up()
    assert scrape(stage, observer)["capq_store_up",] == 0

    file.unlink()
    await keeper.catch_up()
    keeper.database.close()
    seen = scrape(stage, observer)
    assert (seen["capq_store_up",], seen["capq_store_unstored_requests",]) == (1, 0)


def test_any_name_stays_one_label():
    name = 'a"} 1\n\\b{ü'
    stage = BrokerStage({})
    stage.core.configure({name: PoolConfig()}, stage.now)

    assert scrape(stage)["capq_pool_waiting", name] == 0


def test_a_family_that_takes_several_pieces_has_one_heading_and_every_series():
    urls = [f"http://gpu-{number}" for number in range(2 * SUBJECTS_AT_ONCE + 1)]
    stage = BrokerStage(dict.fromkeys(urls, 1))

    text = b"".join(metrics_text(Observer(stage.core, lambda: stage.now))).decode()

    (family,) = (each for each in text_string_to_metric_families(text) if each.name == "capq_replica_up")
    assert [each.labels["replica"] for each in family.samples] == urls


def test_a_recovering_broker_gives_an_autoscaler_nothing_to_act_on():
    seen = scrape(BrokerStage({A: 2}, recover=True))

    assert seen["capq_broker_recovering",] == 1
    assert ("capq_pool_wanted_replicas", POOL) not in seen


def test_a_standby_tells_only_of_itself():
    stage = BrokerStage({A: 2})

    stage.core.stand_by(stage.now)

    own = {name: value for (name, *_), value in scrape(stage).items() if name.startswith("capq_")}
    assert own == {"capq_build_info": 1} | {
        f"capq_broker_{n}": 0 for n in ("leader", "recovering", "sessions")
    }
