"""`capq check`, against replicas with all kinds of fault."""

import asyncio
import itertools
import re

import pytest

from capq.broker.core import Probe
from capq.broker.probes import scheduler
from capq.broker.probes.requests import REFUSED
from capq.cli.check import survey
from testbed.check_command import check
from testbed.replica import replying
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio

SECRET = "sk-never-shown"
POOL = "pools: {a: {replicas: [x:1]}}"
BUDGET = "tenants: {a: {budget: {spend: 5}}}"
ISSUER = "issuers: [{issuer: 'https://sso.test', audience: capq, tenant_claim: team}]"
OPEN = "pools: {a: {replicas: ['https://x:1'], api_key: k}}, frontend: {host: 0.0.0.0}"


async def llama(lab, **options):
    replica = await lab.replica(**options)
    replica.routes["/props"] = replying(200, {"total_slots": 4})
    return replica


async def test_a_sound_fleet_is_described_and_passes(lab):
    listed, found = await llama(lab), await llama(lab)
    (lab.directory / "replicas").write_text(found.url)

    done = await check(
        listed.url, "--strict", "--set", f"pools.default.discovery.file={lab.directory}/replicas"
    )

    assert done.exit_code == 0
    assert "Pool default: 2 replicas, 8 slots up" in done.output
    for replica in (listed, found):
        assert re.search(rf"{replica.url} +up +llama\.cpp +4 \(from the engine\) +- +- +tiny\n", done.output)
    assert "nothing wrong" in done.output
    assert lab.fleet.arrivals == []


async def test_it_waits_a_while_for_a_replica_that_loads_its_model(lab, monkeypatch):
    replica = await llama(lab)
    ready = dict(replica.routes)
    replica.routes.update(dict.fromkeys(ready, replying(503)))

    monkeypatch.setattr(survey, "LOADING_S", 0)
    assert "answered 503; it may still be loading its model" in (await check(replica.url)).output

    monkeypatch.setattr(survey, "LOADING_S", PATIENCE_S)
    checking = asyncio.create_task(check(replica.url))
    await replica.until_probed(2)
    replica.routes.update(ready)
    done = await checking

    assert done.exit_code == 0
    assert all(each in done.output for each in ("Waiting up to", "4 (from the engine)"))


async def test_it_can_wait_for_a_vllm_that_takes_no_connections_until_it_has_loaded(lab, monkeypatch):
    replica, probe_http, probes = await llama(lab), scheduler.probe_http, itertools.count()

    async def refusing_twice(*arguments):
        return (Probe.FAILED, REFUSED) if next(probes) < 2 else await probe_http(*arguments)

    monkeypatch.setattr(scheduler, "probe_http", refusing_twice)
    at_once, patient = await check(replica.url), await check(replica.url, "--wait", str(int(PATIENCE_S)))

    assert (at_once.exit_code, patient.exit_code) == (1, 0)
    assert "add --wait" in at_once.output


async def test_each_fault_is_named_and_no_secret_is(lab):
    big, other, locked = (
        await llama(lab),
        await llama(lab, models=["huge"]),
        await llama(lab, api_key="right"),
    )
    plain, dead, missing = await lab.replica(models=[]), lab.port().address, str(lab.directory / "missing")
    lab.configure(
        pools={
            "chat": {"replicas": [{"url": big, "capacity": 9}, other, other], "aliases": {"gpt": "gone"}},
            "locked": {"replicas": [locked, dead], "api_key": SECRET},
            "twice": {"replicas": [plain, {"url": "gpu.test:1", "advertised_address": plain.url[7:]}]},
            "found": {"discovery": {"file": missing}, "tls": {"ca": missing}},
            "empty": {},
        },
        broker={"host": "0.0.0.0", "elect": f"etcd://{dead}/capq"},
        tenants={"search": {"keys": [SECRET], "pools": ["ranker"]}},
    )

    done = await check("--config", lab.config_file)

    assert done.exit_code == 1
    expected = [
        f"error: the election cannot be held: etcd at {dead} cannot be reached",
        "error: a broker on 0.0.0.0 gives",
        f"error: pools.found.tls: cannot read {missing}",
        f"error: pool found: discovery failed: cannot read {missing}",
        "error: pool chat: the alias gpt stands for gone, which no replica lists; they list tiny, huge",
        f"error: {locked.url}: it does not accept its `api_key`",
        f"error: http://{dead}: it refuses connections",
        f"warning: {big.url}: capacity 9 is above the engine's 4 slots",
        "warning: pool chat: not every replica lists tiny (1 of 2), huge (1 of 2)",
        f"warning: pool chat: listed more than once, and counted once: {other.url}",
        "warning: pool chat: a frontend on another host would look on its own host",
        f"warning: {plain.url}, http://gpu.test:1: they have one address",
        f"warning: {plain.url}, http://gpu.test:1: it does not tell its capacity",
        "warning: pool empty: it has no `replicas`",
        "warning: tenant search: there is no pool ranker",
    ]
    assert [line for line in expected if line not in done.output] == []
    assert SECRET not in done.output


@pytest.mark.parametrize(
    ("path", "cause"),
    [("access.log", None), ("no/access.log", "there is no folder"), (".", "it is a folder")],
)
async def test_an_access_log_is_checked_and_not_created(lab, path, cause):
    path = lab.directory / path
    lab.configure(pools={"chat": {"replicas": [await llama(lab)]}}, frontend={"access_log": str(path)})

    result = await check("--config", lab.config_file)

    assert result.exit_code == bool(cause)
    assert (
        f"error: cannot write the access log {path}: {cause}" if cause else "nothing wrong"
    ) in result.output
    assert not path.is_file()


async def test_a_dead_replica_is_named_before_the_alias_that_it_makes_look_wrong(lab):
    lab.configure(pools={"chat": {"replicas": [await llama(lab), lab.port().address], "aliases": {"a": "b"}}})

    output = (await check("--config", lab.config_file)).output

    assert output.index("it refuses connections") < output.index("the alias a stands for b")


async def test_offline_it_calls_nothing_and_only_strict_fails_for_a_warning(lab):
    replica = await lab.replica()
    lab.configure(pools={"chat": {"replicas": [replica, replica], "tls": {"ca": "missing.pem"}}})

    assert (await check("--config", lab.config_file, "--offline")).exit_code == 0
    assert (await check("--config", lab.config_file, "--offline", "--strict")).exit_code == 1
    assert replica.connections_made == 0


async def test_a_budget_needs_a_store_which_is_not_created(lab, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.directory / "state"))
    lab.configure(pools={"chat": {"replicas": [await llama(lab)]}}, tenants={"a": {"budget": {"tokens": 5}}})

    without = await check("--config", lab.config_file, "--store", "none")

    assert (without.exit_code, "error: the budget of tenant 'a'" in without.output) == (1, True)
    for store in ([], ["--store", lab.directory / "store.db"]):
        assert "nothing wrong" in (await check("--config", lab.config_file, *store)).output
    assert list(lab.directory.iterdir()) == [lab.config_file]


async def test_a_price_that_no_request_would_be_charged_is_named(lab):
    pools = {
        "chat": {"replicas": [await llama(lab)], "aliases": {"gpt": "tiny"}},
        "idle": {"models": ["rare"]},
        "cloud": {"provider": True, "replicas": [await lab.replica()]},
    }
    models = {
        "big": {"targets": [{"pool": "cloud", "model": "hosted-1"}]},
        "claude-*": {"targets": [{"pool": "cloud"}]},
    }
    charged, unused = ["tiny", "ti*", "rare", "hosted-1", "claude-5", "*"], ["gpt", "big", "hosted-l", "x*"]
    prices = {name: {"input": 1} for name in charged + unused}

    async def named():
        lab.configure(pools=pools, models=models, prices=prices)
        return re.findall(r"warning: price (\S+):", (await check("--config", lab.config_file)).output)

    assert await named() == sorted(unused)
    pools["silent"] = {"replicas": [await lab.replica(models=[])]}
    assert await named() == []


async def test_invalid_settings_name_their_line(lab):
    lab.config_file.write_text("pools:\n  chat:\n    replica: [gpu-1:8000]\n")

    done = await check("--config", lab.config_file)

    assert done.exit_code == 1
    assert "capq.yaml:3: pools.chat.replica: unknown key; did you mean `replicas`?" in done.output
    assert (await check()).exit_code == 2


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "there is no pool"),
        ("# pools:\ndefaults: {capacity: 4}\n", "there is no pool"),
        (
            "pools: {a: {replicas: [x:1], fallback: Cloud}, Cloud: {replicas: [y:1]}}",
            "and not the pool cloud",
        ),
        ("pools: {a: {replicas: [b]}, b: {replicas: [y:1]}}", "and not the pool b"),
        ("pools: {a: {replicas: [x:1], aliases: {'claude-*': coder}}}", "no wildcard, so claude-* matches"),
        ("pools: {a: {replicas: [x:1], allow_paths: [/v1/*/x]}}", "no wildcard, so /v1/*/x matches"),
        ("pools: {a: {replicas: [x:1], aliases: {fast: big, big: coder}}}", "alias fast stands for big"),
        ("{broker: {store: none}, tenants: {a: {}}}", "tenant a: it has no key, and there is no store"),
        (f"{{{POOL}, tenants: {{a: {{}}}}}}", None),
        (f"{{broker: {{store: none}}, tenants: {{a: {{}}}}, {ISSUER}}}", None),
        (f"{{{POOL}, {BUDGET}}}", "tenant a: its budget is of money, but no model costs any"),
        (f"{{{POOL}, {BUDGET}, prices: {{'*': {{output: 1}}}}}}", None),
        (f"{{{OPEN}}}", "error: on 0.0.0.0, anyone who can reach this frontend"),
        (f"{{{OPEN}, {ISSUER}}}", None),
        ("frontend: {broker: 'b:7771'}", None),
        ("pools: {cloud: {replicas: ['cloud:8000'], allow_paths: [/own/*], aliases: {a: a}}}", None),
    ],
)
async def test_settings_that_cannot_mean_what_they_seem_to_are_named(tmp_path, text, named):
    (tmp_path / "capq.yaml").write_text(text)

    done = await check("--config", tmp_path / "capq.yaml", "--offline", "--strict")

    assert (done.exit_code, (named or "nothing wrong") in done.output) == (1 if named else 0, True)


@pytest.mark.parametrize(
    ("name", "target", "warns"),
    [
        ("claude-*", {}, True),
        ("claude-*", {"model": "tiny"}, False),
        ("ti*", {}, False),
        ("gpt-*", {}, False),
    ],
)
async def test_a_wildcard_that_matches_nothing_in_its_pool_needs_a_model(lab, name, target, warns):
    pool = {"replicas": [await llama(lab)], "aliases": {"gpt-4": "tiny"}}
    lab.configure(pools={"gpus": pool}, models={name: [{"pool": "gpus", **target}]})

    done = await check("--config", str(lab.config_file))

    assert ("give the target a `model`, such as tiny" if warns else "nothing wrong") in done.output
