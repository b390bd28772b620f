"""Where roles come from, and where they show."""

import re

import pytest
from pydantic import ValidationError

from capq.broker.discovery.file import parse_replicas
from capq.config.discovery import DiscoveryConfig
from testbed.check_command import check
from testbed.engines import MockVllm
from testbed.engines.split import MockSplitSglang
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


def test_a_file_gives_each_replica_its_role():
    found = parse_replicas(b"- {url: 'http://a:1', role: prefill}\n- http://b:1", "replicas.yaml", "http")

    assert [each.role for each in found.values()] == ["prefill", "both"]


def test_the_second_source_has_the_settings_of_the_first():
    service = DiscoveryConfig(kubernetes={"service": "d", "namespace": "llm"}, prefill="p").by_role()[
        "prefill"
    ]
    srv = DiscoveryConfig(srv="_d._tcp.test", prefill="_p._tcp.test").by_role()["prefill"]

    assert (service.kubernetes.service, service.kubernetes.namespace) == ("p", "llm")
    assert srv.srv == "http://_p._tcp.test"


@pytest.mark.parametrize(
    "source", [{"file": "replicas"}, {"registration": True}, {"kubernetes": {"service": "d"}}]
)
def test_a_second_source_that_cannot_work_is_refused(source):
    with pytest.raises(ValidationError, match="`prefill`"):
        DiscoveryConfig(**source, prefill="No Name")


async def test_commands_give_roles_and_status_shows_them(lab):
    added, registered = await lab.replicas(2)
    lab.configure(pools={"main": {"discovery": {"registration": True}}})
    broker, _ = await lab.serve("--config", lab.config_file)

    async def roles():
        return {url: each.role for url, each in (await broker.replicas()).items()}

    await lab.run("replica", "add", added.url, "--role", "decode", "--broker", broker.address)
    lab.spawn("replica", "register", registered.url, "--role", "prefill", "--broker", broker.address)

    await eventually(roles, equals={added.url: "decode", registered.url: "prefill"})
    assert re.search(rf"{registered.url} +prefill ", await lab.run("status", "--broker", broker.address))
    await broker.call("SetReplica", url=added.url, role="both")
    assert (await roles())[added.url] == ""


async def test_check_finds_a_role_that_lacks_the_other(lab):
    async with MockSplitSglang({}, "decode") as decoder, MockVllm() as prefiller:
        unknown = await lab.replica()
        prefillers = [{"url": each.url, "role": "prefill"} for each in (prefiller, unknown)]
        lab.configure(
            pools={"d": {"replicas": [decoder.url]}, "p": {"replicas": prefillers, "route_prefix": "/p"}}
        )

        done = await check("--config", lab.config_file)

    assert "sglang (decode)" in done.output
    assert "error: pool d: it has no prefill replica" in done.output
    assert "error: pool p: it has only prefill replicas" in done.output
    assert f"error: {unknown.url}: capq knows no handover" in done.output
