"""No key is lent to strangers, or crosses a network in the clear, unless the operator says `insecure`."""

import signal

import grpc
import pytest

from capq.config.schema import Config
from capq.process.preflight import exposed_secrets
from testbed.certificates import Authority

pytestmark = pytest.mark.anyio

FAR = "http://gpu.test:8000"  # It is refused, and so never called.
NEAR = "http://127.0.0.1:8000"
EVERYWHERE = {"host": "0.0.0.0"}


def pools(*replicas, **settings):
    return {"pools": {"chat": {"replicas": replicas, **settings}}}


@pytest.mark.parametrize(
    ("config", "way_out"),
    [
        (pools(NEAR, api_key="MARKER") | {"frontend": EVERYWHERE}, "tenants"),
        (pools({"url": NEAR, "headers": {"X-Api-Key": "MARKER"}}) | {"frontend": EVERYWHERE}, "tenants"),
        (pools(NEAR, api_key="MARKER") | {"broker": EVERYWHERE | {"token": "t"}}, "broker.tls"),
        (pools({"url": FAR, "api_key": "MARKER"}), "https://"),
        (pools({"url": NEAR, "advertised_address": "gpu.test"}, api_key="MARKER"), "https://"),
        (pools(NEAR, api_key="MARKER", proxy="http://proxy.test:3128"), "https://"),
        (pools(api_key="MARKER", discovery={"dns": FAR}), "https"),
    ],
)
async def test_it_does_not_start_and_names_the_ways_out(lab, config, way_out):
    lab.configure(**config)

    process = lab.spawn("serve", "--config", lab.config_file)

    assert await process.exit_code() == 1
    assert [each in process.log for each in (way_out, "--insecure", "MARKER")] == [True, True, False]
    trusting = config | {"broker": config.get("broker", {}) | {"insecure": True}}
    assert list(exposed_secrets(Config.model_validate(trusting), has_frontend=True)) == []


async def test_etcds_password_needs_tls(lab):
    settings = {"broker.etcd.user": "capq", "broker.etcd.password": "MARKER"}

    process = lab.spawn("broker", "--elect", "etcd://etcd.test/capq", settings=settings)

    assert await process.exit_code() == 1
    assert [each in process.log for each in ("broker.etcd.tls", "MARKER")] == [True, False]


def test_each_way_out_is_one(tmp_path):
    authority = Authority(tmp_path)
    tls, keyed = authority.issue("capq.test"), pools(NEAR, api_key="key")
    for config in (
        pools(FAR) | {"frontend": EVERYWHERE, "broker": EVERYWHERE | {"token": "t"}},
        pools("https://gpu.test", api_key="key"),
        keyed | {"frontend": EVERYWHERE, "tenants": {"search": {"keys": ["k"]}}},
        keyed | {"frontend": EVERYWHERE | {"tls": tls | {"ca": authority.file}}},
        keyed | {"broker": EVERYWHERE | {"tls": tls}},
    ):
        assert list(exposed_secrets(Config.model_validate(config), has_frontend=True)) == []


async def test_a_frontend_that_checks_nobody_lends_no_key_that_its_broker_sends(lab):
    keyed, plain = await lab.replica(api_key="key"), await lab.replica()
    lab.configure(
        pools={
            "chat": {"replicas": [keyed], "api_key": "key"},
            "open": {"replicas": [plain], "route_prefix": "/open"},
        }
    )
    broker = await lab.broker("--config", lab.config_file)
    careful = await lab.frontend(broker.address, "--host", "0.0.0.0")
    trusting = await lab.frontend(broker.address, "--host", "0.0.0.0", "--insecure")
    for frontend in (careful, trusting):
        for replica in (keyed, plain):
            await lab.client(frontend.url).until_body_has("/health", f"{replica.url} UP")

    refusal = await lab.client(careful.url).post()

    assert (refusal.status, "--insecure" in refusal.error, keyed.arrivals) == (403, True, [])
    await careful.process.until_logged("--insecure")
    assert (await lab.client(careful.url).post(path="/open/work")).status == 200
    assert (await lab.client(trusting.url).post()).status == 200


async def test_no_reload_change_or_discovery_exposes_a_key_later(lab):
    replica, listing = await lab.replica(), lab.directory / "replicas.yaml"
    listing.write_text(f"- {replica.url}\n- {{url: '{FAR}', api_key: MARKER}}\n")
    lab.configure(**pools(discovery={"file": str(listing)}))
    broker = await lab.broker("--config", lab.config_file)
    await broker.until_state(replica, "UP")
    await broker.process.until_logged("Leaving out")

    with pytest.raises(grpc.RpcError, match="--insecure"):
        await broker.call("SetReplica", url="http://other.test:8000", api_key="MARKER")
    lab.configure(**pools(FAR, api_key="MARKER"))
    broker.process.signal(signal.SIGHUP)
    await broker.process.until_logged("Reload failed")

    assert list(await broker.replicas()) == [replica.url]
    assert "MARKER" not in broker.process.log
