"""deploy/monitoring and docs/monitoring.md, against a real Prometheus that scrapes capq under traffic."""

import contextlib
import dataclasses
import json
import re
import subprocess

import anyio
import httpx
import pytest
import yaml

from testbed import writer
from testbed.lab import QUICK_SESSIONS, Lab
from testbed.outside.programs import require
from testbed.process import START_PATIENCE_S
from testbed.prompts import CHAT, Conversation
from testbed.replica import Call
from testbed.tenants import bearer, signed, with_keys
from testbed.waiting import eventually
from tests.real.commands import ROOT, run

pytestmark = pytest.mark.anyio

MONITORING = ROOT / "deploy/monitoring"
PAGE = (ROOT / "docs/monitoring.md").read_text()
ALERTS = (MONITORING / "alerts.yaml").read_text()
DASHBOARD = json.loads((MONITORING / "grafana-dashboard.json").read_text())
(KEDA_TRIGGER,) = yaml.safe_load((MONITORING / "keda.yaml").read_text())["spec"]["triggers"]
VARIABLES = {"$__rate_interval": "5m", "$namespace": ".*", "$pool": ".*"}
READ_TOKEN = "the-read-token"


class Prometheus:
    """With the shipped configuration. Only its targets, its secret's file and its pace differ."""

    def __init__(self, lab, broker_address, frontend_address):
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        for job, address in zip(config["scrape_configs"], (broker_address, frontend_address), strict=True):
            job["static_configs"] = [{"targets": [address]}]
        token_file, config_file = lab.directory / "read-token", lab.directory / "prometheus.yaml"
        config["scrape_configs"][0]["authorization"]["credentials_file"] = str(token_file)
        token_file.write_text(READ_TOKEN)
        config_file.write_text(yaml.safe_dump(config))
        address = lab.port().address
        flags = {
            "config.file": config_file,
            "storage.tsdb.path": lab.directory / "tsdb",
            "web.listen-address": address,
            "log.level": "warn",
        }
        self._popen = subprocess.Popen([require("prometheus"), *(f"--{k}={v}" for k, v in flags.items())])
        self._api = httpx.AsyncClient(base_url=f"http://{address}/api/v1", timeout=30, trust_env=False)

    async def get(self, path, **parameters):
        """None until it has started."""
        try:
            answer = await self._api.get(path, params=parameters)
        except httpx.ConnectError:
            return None
        assert answer.status_code in (200, 503), (parameters, answer.text)
        return answer.json()["data"] if answer.is_success else None

    async def values(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        data = await self.get("/query", query=query)
        return (
            [float(each["value"][1]) for each in data["result"] if each["value"][1] != "NaN"] if data else []
        )

    async def aclose(self):
        self._popen.kill()
        self._popen.wait()
        await self._api.aclose()


@dataclasses.dataclass
class Watched:
    """A broker, a frontend of two workers, two tenants, and five replicas: one is down, and two decode."""

    lab: Lab
    prometheus: Prometheus
    admin_url: str
    frontend_url: str

    async def until_data_for(self, queries):
        """The traffic goes on meanwhile, since a rate needs a rise between two scrapes."""

        async def without_data():
            await self._send_traffic()
            queries[:] = [query for query in queries if not await self.prometheus.values(query)]
            return queries

        await eventually(without_data, equals=[], timeout=START_PATIENCE_S)

    async def scrapes(self):
        """The broker's text and the frontend's, once every family has samples."""
        await self.until_data_for(["capq_pool_wanted_replicas", "capq_errors_total", "capq_retries_total"])
        clients = map(self.lab.client, (self.admin_url, self.frontend_url))
        return [(await each.get("/metrics", headers=bearer(READ_TOKEN))).text for each in clients]

    async def _send_traffic(self):
        """A conversation, a retried request, one over its tenant's rate, and two streams that break."""
        client, conversation = self.lab.client(self.frontend_url), Conversation()
        for _ in range(2):
            turn = conversation.next_turn(stream=True, stream_options={"include_usage": True})
            await client.post(turn, headers=signed("search"))
        for replica in self.lab.fleet:
            replica.script = self._refuse_once
        await client.post(headers=signed("search"))
        await client.post(headers=signed("batch"))
        for fields in ({}, {"n": 2}):  # Only the first can be resumed.
            self.lab.fleet.follow(self._break_once)
            answer = await client.send(
                writer.request(CHAT, model="writer", **fields), headers=signed("search")
            )
            await answer.until_over()
            answer.connection.close()
        self.lab.fleet.follow(Call.answer)

    def _break_once(self, call):
        self.lab.fleet.follow(writer.write_whole)
        call.begin()
        call.write(b"".join(writer.events_for(call)[:3]))
        call.die()

    def _refuse_once(self, call):
        for replica in self.lab.fleet:
            replica.script = Call.answer
        call.reply(503)


@pytest.fixture(scope="module")
async def watched(shared_lab):
    lab = shared_lab
    broker_port, admin_port, http_port = lab.port(), lab.port(), lab.port()
    # It starts first, since it waits 5 s before it scrapes.
    async with contextlib.aclosing(Prometheus(lab, admin_port.address, http_port.address)) as prometheus:
        replicas = await lab.replicas(3)
        await replicas[0].stop()
        decoders = [
            {"url": each.url, "role": "decode"}
            for each in await lab.replicas(2, models=[writer.MODEL | {"id": "writer"}])
        ]
        patient = {"retry_budget": 1, "health": {"eject_after": 1000}}
        lab.configure(
            pools={
                "chat": {"replicas": list(replicas), **patient},
                "split": {"replicas": decoders, **patient},
            },
            tenants=with_keys(search={"budget": {"tokens": 10**12}}, batch={"requests_per_minute": 1}),
            broker={"token": "the-token", "read_token": READ_TOKEN},
            frontend={"workers": 2},
        )
        config = ("--config", lab.config_file)
        ports = ("--port", broker_port.number, "--admin-port", admin_port.number)
        broker = lab.spawn("broker", *config, *ports, settings=QUICK_SESSIONS)
        frontend = await lab.frontend(broker_port.address, *config, "--port", http_port.number)
        await broker.announced("Broker")
        yield Watched(lab, prometheus, f"http://{admin_port.address}", frontend.url)


def families(text):
    return dict(re.findall(r"^# TYPE (\S+) (\w+)$", text, re.M))


async def test_promtool_accepts_the_metrics(watched):
    for text in await watched.scrapes():
        done = await anyio.run_process(
            [require("promtool"), "check", "metrics"], input=text.encode(), check=False
        )
        assert "capq_build_info" in text
        assert (done.returncode, done.stderr) == (0, b"")


async def test_promtool_accepts_the_rules_and_their_tests():
    await run(require("promtool"), "check", "config", "--syntax-only", MONITORING / "prometheus.yaml")
    await run(require("promtool"), "check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    await run(require("promtool"), "test", "rules", MONITORING / "alerts_test.yaml")


def test_every_alert_is_tested_and_documented():
    alerts = set(re.findall(r"alert: (\w+)", ALERTS))

    assert set(re.findall(r'alertname="(\w+)"', (MONITORING / "alerts_test.yaml").read_text())) == alerts
    assert set(re.findall(r"^\| `(Capq\w+)`", PAGE, re.M)) == alerts


async def test_the_manual_lists_the_metrics_that_are_served(watched):
    scrapes = await watched.scrapes()

    for heading, text in zip(("The broker's metrics", "A frontend's metrics"), scrapes, strict=True):
        section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
        served = {name: kind for name, kind in families(text).items() if name.startswith("capq_")}
        assert dict(re.findall(r"^\| `(capq_\w+)` \| (\w+) \|", section, re.M)) == served


async def test_the_rules_run_on_metrics_that_exist(watched):
    await watched.until_data_for(re.findall(r"\b(?:capq[_:]|process_)[\w:]+", ALERTS))

    groups = (await watched.prometheus.get("/rules"))["groups"]
    assert [rule for group in groups for rule in group["rules"] if rule["health"] == "err"] == []


async def test_every_query_of_the_dashboard_returns_data(watched):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    for variable in DASHBOARD["templating"]["list"]:
        queries += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    assert len(queries) > 40

    await watched.until_data_for(queries)


async def test_the_query_for_keda_gives_one_number(watched):
    query = KEDA_TRIGGER["metadata"]["query"]

    async def count():  # a scrape that is late leaves no value until the next
        return len(await watched.prometheus.values(query))

    await watched.until_data_for([f"{query} > 0"])

    await eventually(count, equals=1)
