"""The store on a real etcd, run as operators run it."""

import base64
import secrets

import pytest

from capq.broker.changes.storage import StoreError
from capq.broker.election.etcd import EtcdStore
from capq.config.broker import BrokerConfig
from capq.config.election import EtcdAccess, election_target
from capq.net.tls import TlsFiles
from testbed.certificates import Authority
from testbed.outside.etcd import Etcd
from testbed.store_contract import LONG_LEASE_S, Contract, adding, closing_all, take_over
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def name():
    return f"capq/{secrets.token_hex(4)}"


@pytest.fixture
async def open_store(etcd, name):
    def make(identity, lease_s=LONG_LEASE_S, at=etcd.address, **access):
        return EtcdStore(
            election_target(f"etcd://{at}/{name}"), EtcdAccess(**access), identity, lease_s, PATIENCE_S
        )

    async with closing_all(make) as open_store:
        yield open_store


def encoded(text):
    return base64.b64encode(text.encode()).decode()


class TestEtcd(Contract):
    pass


async def test_renewals_and_polls_do_not_grow_its_history(open_store, etcd):
    one, other = open_store("one"), open_store("other")
    await one.claim()
    revision = etcd.call("kv/range", key=encoded("any"))["header"]["revision"]

    for store in (one, other) * 2:
        await store.claim()

    assert etcd.call("kv/range", key=encoded("any"))["header"]["revision"] == revision


async def test_a_leader_whose_key_was_deleted_finds_out(open_store, etcd, name):
    one, other = open_store("one"), open_store("other")
    await one.claim()

    etcd.call("kv/deleterange", key=encoded(f"{name}/leader"))

    assert [(await store.claim()).is_us for store in (other, one)] == [True, False]


async def test_it_goes_on_to_the_next_endpoint(open_store, etcd, lab):
    relay = await lab.relay(etcd.address)
    store = open_store("one", at=f"{lab.port().address},{relay.address},{etcd.address}")

    assert (await store.claim()).is_us
    relay.drop(and_refuse=True)
    assert (await store.claim()).is_us


async def test_a_write_whose_answer_was_lost_is_not_made_and_is_taken_back(open_store):
    store = open_store("one")
    changes, overlay = await take_over(store)
    write = store.write

    async def write_and_lose_the_answer(data, version):
        store.write = write
        assert await write(data, version)
        raise StoreError("no answer")

    store.write = write_and_lose_the_answer
    with pytest.raises(StoreError):
        await changes.make(adding("pool"))
    await changes.repair()

    assert overlay.pools() == (await take_over(store))[1].pools() == {}


async def test_a_change_left_from_an_earlier_term_does_not_overwrite_another_leaders(open_store):
    one, other = open_store("one"), open_store("other")
    old, overlay = await take_over(one, leads=lambda: False)
    await one.resign()
    await (await take_over(other))[0].make(adding("kept"))
    await other.resign()
    assert (await one.claim()).is_us

    with pytest.raises(StoreError):
        await old.make(adding("refused"))
    await old.take_over()

    assert list(overlay.pools()) == ["kept"]


async def test_client_certificates_and_a_login_that_reaches_only_its_own_keys(open_store, name, tmp_path):
    authority = Authority(tmp_path)
    identity = authority.issue("broker.test")
    tls, context = identity | {"ca": authority.file}, authority.client_context(identity)
    with Etcd(tmp_path, TlsFiles(authority.file, **authority.issue("etcd.test"))) as etcd:
        own_keys = {"permType": "READWRITE", "key": encoded(f"{name}/"), "range_end": encoded(f"{name}0")}
        for user in ("root", "capq"):
            etcd.call("auth/user/add", context, name=user, password=f"{user}-secret")
            etcd.call("auth/role/add", context, name=user)
            etcd.call("auth/user/grant", context, user=user, role=user)
        etcd.call("auth/role/grant", context, name="capq", perm=own_keys)
        etcd.call("auth/enable", context)

        store = open_store("one", at=etcd.address, tls=tls, user="capq", password="capq-secret")
        changes, _ = await take_over(store)
        etcd.stop()
        etcd.start()  # it has forgotten the token
        await changes.make(adding("pool"))
        await store.resign()

        with pytest.raises(StoreError, match="invalid user ID or password"):
            await open_store("other", at=etcd.address, tls=tls, user="capq", password="wrong").claim()
        with pytest.raises(StoreError, match="cannot be reached"):
            await open_store("other", at=etcd.address, tls={"ca": authority.file}).claim()


async def test_a_server_that_is_not_etcd_is_named(open_store, lab):
    address = (await lab.replica()).url.removeprefix("http://")

    with pytest.raises(StoreError, match=f"etcd at {address}"):
        await open_store("one", at=address).claim()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("etcd://host:2379", "expected etcd://HOST:PORT/NAME"),
        ("consul://host/name", "expected etcd://HOST:PORT/NAME"),
        ("etcd://host:port/name", "no valid host and port"),
        ("etcd://me:secret@host/name", "broker.etcd.password"),
        ("etcd://host/name?tls=1", "the name takes"),
        ("etcd://a/capq,etcd://b/other", "share one name"),
        ("kubernetes://prod/My_Name", "lower-case"),
    ],
)
def test_a_bad_url_gets_its_fix(url, cause):
    with pytest.raises(ValueError, match=cause):
        BrokerConfig(elect=url)


@pytest.mark.parametrize("url", ["etcd://a,etcd://b/capq", "etcd://a:2379/capq, etcd://b/capq/"])
def test_each_endpoint_may_be_a_url(url):
    assert BrokerConfig(elect=url).elect == "etcd://a:2379,b:2379/capq"
