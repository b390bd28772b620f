"""`capq tenant` and `capq key`, with a broker and two frontends."""

import json
import re
import signal
import time
from hashlib import sha256

import anyio
import pytest

from capq.broker.store import tables
from capq.broker.store.database import Database
from capq.cli.key_commands import PAGE_SIZE
from capq.protocol.key_shards import shard_of
from testbed.outside.programs import require
from testbed.tenants import bearer, start, with_keys
from testbed.waiting import eventually
from tests.usage.commands import Commands

pytestmark = pytest.mark.anyio

OPERATOR, READER = "the-operators-secret", "the-readers-secret"


async def pools(lab):
    return {"gpus": {"replicas": [await lab.replica()]}}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lab, settings = shared_lab, {"broker.token": OPERATOR, "broker.read_token": READER}
    return await start(lab, settings=settings, pools=await pools(lab), tenants=with_keys(filed={"weight": 2}))


@pytest.fixture
def capq(stack):
    return Commands(stack, OPERATOR)


async def answers(stack, key):
    """The status that each frontend gives a request with the key."""
    return [(await client.post(headers=bearer(key) if key else {})).status for client in stack.clients()]


async def listed(capq, key_id):
    return next(each for each in (await capq.json("key list"))["keys"] if each["id"] == key_id)


async def settings_of(capq, name):
    return next(
        each["settings"] for each in (await capq.json("tenant list"))["tenants"] if each["name"] == name
    )


async def test_the_life_of_a_key(lab):
    store = {"store": str(lab.directory / "store.db")}
    stack = await start(lab, frontends=2, pools=await pools(lab), broker=store)
    capq = Commands(stack)
    assert await answers(stack, None) == [200, 200]

    assert "every request needs a key from now on" in (await capq.run("tenant add search")).log
    assert await answers(stack, None) == [401, 401]
    made = await capq.json("key create search --label laptop")
    assert await answers(stack, made["key"]) == [200, 200]
    spare = await capq.json("key create search")

    async def last_use():
        return (await listed(capq, made["id"]))["last_used_at"]

    assert made["created_at"] <= await eventually(last_use) <= time.time()
    assert (await listed(capq, spare["id"]))["last_used_at"] is None

    await capq.run("key revoke", made["id"])
    assert await answers(stack, made["key"]) == [401, 401]

    await lab.restart(stack.broker, signal.SIGKILL)
    await stack.broker.until(sessions=2)
    await lab.until_ready(stack)
    assert (await answers(stack, made["key"]), await answers(stack, spare["key"])) == ([401, 401], [200, 200])
    table = await capq.output("key list")
    assert re.search(rf"{made['id']} +search +revoked +[\d :-]+ never +[\d :-]+ laptop\n", table)

    assert "--allow-anyone" in await capq.error("tenant remove search")
    await capq.run("tenant remove search --allow-anyone")
    assert await answers(stack, None) == [200, 200]
    await capq.run("tenant add search")
    assert await answers(stack, spare["key"]) == [401, 401]

    files = [path for path in lab.directory.rglob("*") if path.is_file() and not path.match("*-key.out")]
    kept = b"".join(path.read_bytes() for path in files)
    for key in (made["key"].encode(), spare["key"].encode()):
        assert (key in kept, sha256(key).hexdigest().encode() in kept) == (False, True)


async def test_a_frontend_that_is_out_of_touch_is_named_and_catches_up(lab):
    stack = await start(lab, frontends=1, pools=await pools(lab), tenants=with_keys(filed={}))
    capq, frontend = Commands(stack), stack.frontend.process

    async def revoke_while_it_is_frozen():
        """On a busy host, its session may end before the command starts, and then nobody is behind."""
        await stack.broker.until(sessions=1)
        made = await capq.json("key create filed")
        frontend.signal(signal.SIGSTOP)
        revoked = await capq.run("key revoke", made["id"])
        frontend.signal(signal.SIGCONT)
        return "Warning: these frontends are out of touch" in revoked.log and made["key"]

    key = await eventually(revoke_while_it_is_frozen)

    await eventually(lambda: answers(stack, key), equals=[401])


async def test_a_key_expires_and_can_be_given_more_time(stack, capq):
    made = await capq.json("key create filed --expires 90d")
    assert made["expires_at"] - made["created_at"] == pytest.approx(90 * 86400, abs=600)

    assert "It is expired" in await capq.output("key set --expires now", made["id"])
    assert await answers(stack, made["key"]) == [401]
    await capq.run("key set --expires never --label kept", made["id"])
    assert await answers(stack, made["key"]) == [200]

    await capq.run("key set --expires 1s", made["id"])
    await eventually(lambda: answers(stack, made["key"]), equals=[401])
    assert (await listed(capq, made["id"])).items() >= {"state": "expired", "label": "kept"}.items()


async def test_only_the_key_goes_to_standard_output(stack, capq):
    created = await capq.run("key create filed")
    (key,) = created.output.splitlines()

    assert await answers(stack, key) == [200]
    assert re.match(r"Created key_\w+ for tenant filed\. It never expires", created.log)
    assert key not in created.log + await capq.error("key revoke", key)


async def test_a_key_is_taken_over_by_its_hash_but_only_once(stack, capq):
    line = f"{sha256(b'an-older-key').hexdigest()}  -"

    assert (await capq.json("key create filed --hash", line))["key"] is None
    assert await answers(stack, "an-older-key") == [200]
    assert "known already" in await capq.error("key create filed --hash", line)


async def test_settings_are_spelled_as_in_the_configuration_and_can_be_restored(capq):
    added = await capq.run(
        "tenant add 007 --set weight=3 --set pools=gpus --set 'models=[a, b*]' --set cache_salt=hidden"
        " --set budget.spend=500 --set budget.per=week"
    )
    table = await capq.output("tenant list")
    assert added.log == ""
    assert re.search(
        r"007 +run time +pools=gpus models=a,b\* weight=3 budget.spend=500 budget.per=week\n", table
    )
    assert re.search(r"filed +configuration +weight=2\n", table)

    await capq.run("tenant set 007 --set budget.tokens=9 --unset pools --set models=null")
    assert await settings_of(capq, "007") == {"weight": 3, "budget": {"tokens": 9, "per": "week"}}
    await capq.run("tenant set 007 --unset budget.per --unset budget.spend")
    assert await settings_of(capq, "007") == {"weight": 3, "budget": {"tokens": 9}}
    await capq.run("tenant set 007 --unset budget --unset weight")
    assert await settings_of(capq, "007") == {}
    assert "a tenant '007' already" in await capq.error("tenant add 007")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tenant add ''", "a tenant needs a name"),
        ("tenant add 'two\nlines'", "expected one line"),
        ("tenant add a --set weight", "write it like --set budget.spend=500"),
        ("tenant add a --set pools=", "has no value"),
        ("tenant add a --set wieght=null", "wieght: unknown key; did you mean `weight`?"),
        ("tenant add a --set spend=5", "did you mean `budget.spend`?"),
        ("tenant add a --set budget.tokens=lots", "budget.tokens: expected a whole number, not 'lots'"),
        ("tenant add a --set budget.per=day", "needs either `tokens` or `spend`"),
        ("tenant add a --set pools=gpu", "did you mean 'gpus'?"),
        ("tenant add a --set 'pools=[gpus'", "not valid"),
        ("tenant add a --set keys=k", "capq key create"),
        ("tenant set a", "Name a change"),
        ("tenant set a --set weight=2", "there is no tenant 'a'"),
        ("tenant remove filed", "change it there"),
        ("key create a", "there is no tenant 'a'"),
        ("key create filed --expires 90", "expected a time such as 90d"),
        ("key create filed --expires 1970-01-01", "would have expired already"),
        ("key create filed --hash ''", "it is empty"),
        ("key create filed --hash abc", "expected the 64 hex digits"),
        ("key list --tenant a", "there is no tenant 'a'"),
        ("key set key_0", "Name a change"),
        ("key revoke key_0", "no key has that id"),
    ],
)
async def test_bad_input_gets_a_short_message(capq, line, message):
    assert message in await capq.error(line)


async def test_a_reader_gets_usage_but_no_keys(stack):
    reader = Commands(stack, READER)

    assert "rows" in await reader.json("usage")
    for line in ("key list", "key create filed", "key revoke key_0", "tenant add a"):
        assert "may only inspect" in await reader.error(line)
    assert "needs a secret" in await Commands(stack).error("usage")


async def test_grpcurl_can_do_it_all(stack):
    async def call(method, token=OPERATOR, **request):
        options = "-plaintext", "-H", f"authorization: Bearer {token}", "-d", json.dumps(request)
        command = require("grpcurl"), *options, stack.broker.address, f"capq.v1.BrokerService/{method}"
        done = await anyio.run_process(command, check=False)
        return done.stderr.decode() if done.returncode else json.loads(done.stdout)

    await call("SetTenant", name="curl", settings_json='{"weight": 2}')
    made = await call("CreateKey", tenant="curl")
    assert await answers(stack, made["secret"]) == [200]

    async def usage():
        query = {"start": 1, "tenants": ["curl"], "group_by": ["key"]}
        return (await call("GetUsage", READER, query=query))["table"].get("rows")

    assert [row["key"] for row in await eventually(usage)] == [made["key"]["id"]]
    assert "PermissionDenied" in await call("ListKeys", READER)
    assert "revoked_at" in (await call("SetKey", id=made["key"]["id"], revoke=True))["key"]
    assert len((await call("ListKeys", tenant="curl"))["keys"]) == 1
    for text in ("[]", '{"budget":' * 2000 + "1" + "}" * 2000, json.dumps({"x" * 50_000: 1})):
        assert "InvalidArgument" in await call("SetTenant", name="curl", settings_json=text)
    assert await call("RemoveTenant", name="curl") == {}
    assert "curl" not in str(await call("ListTenants"))


async def test_every_page_of_keys_is_listed(lab):
    digests = [sha256(b"%d" % number).hexdigest() for number in range(PAGE_SIZE + 1)]
    common = {"tenant": "gone", "label": "", "created_at": 1, "expires_at": 0, "revoked_at": 0}
    common |= {"last_used_at": 0, "change": 1}
    rows = [
        common | {"id": each[:16], "hash": each, "shard": shard_of(bytes.fromhex(each))} for each in digests
    ]
    database = Database(str(lab.directory / "store.db"))
    database.write(lambda connection: connection.execute(tables.keys.insert(), rows))
    database.close()
    stack = await lab.stack(settings={"broker.store": database.shown})

    keys = (await Commands(stack).json("key list"))["keys"]

    assert {(each["id"], each["state"]) for each in keys} == {(each[:16], "orphaned") for each in digests}


async def test_without_a_store_the_commands_say_so(lab):
    capq = Commands(await lab.stack(settings={"broker.store": "none"}))

    for line in ("usage", "tenant add a", "key create a", "key list"):
        assert "this broker has no store" in await capq.error(line)
