"""The database's password is shown nowhere."""

import pytest
from pydantic import ValidationError

from capq.broker.store.database import shown_url
from capq.config.broker import BrokerConfig
from testbed.outside.postgres import PASSWORD, USER
from tests.store.support import trouble

pytestmark = pytest.mark.anyio

MALFORMED = [
    "postgresql://capq:one@MARKER@{address}/db",
    "postgresql://capq:MARKER/two@{address}/db",
    "postgresql://capq:12/MARKER@{address}/db",
    "postgresql://capq:12?MARKER@{address}/db",
    "postgresql://capq:MARKER%zz@{address}/db",
    "postgresql://capq:MARKER%00@{address}/db",
    "postgresql://capq:MARKER/db",
    "postgresql://capq:MARKER@127.0.0.1:port/db",
    "postgresql://{address}/db?password=one@MARKER",
    "postgresql:/capq:MARKER@{address}/db",
    "capq:MARKER@{address}/db",
    "host=127.0.0.1 password=MARKER",
    "mysql://capq:MARKER@{address}/db",
]


@pytest.mark.parametrize("url", MALFORMED)
def test_a_url_in_which_the_password_could_pass_for_something_else_is_refused(url):
    with pytest.raises(ValidationError, match="expected postgresql://"):
        BrokerConfig(store=url.format(address="127.0.0.1:1"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgres://u:a:b#c@[::1]:5432/db", "postgresql://u:***@[::1]:5432/db"),
        ("postgresql+psycopg://u:a%40@one:1,two:2/db", "postgresql://u:***@one:1,two:2/db"),
        ("postgresql://u@one:1/db?password=a", "postgresql://u@one:1/db"),
        ("postgresql:///db?host=/run/postgresql&password=a", "postgresql:///db"),
        ("postgresql://", "postgresql://"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert shown_url(BrokerConfig(store=url).store) == shown


async def test_the_refusal_of_a_url_does_not_quote_it(lab):
    url = MALFORMED[0].format(address=lab.port().address)
    lab.configure(broker={"store": url})

    for way in (("--store", url), ("--config", lab.config_file), ("--set", f"broker.store={url}")):
        process = lab.spawn("broker", "--port", 0, "--admin-port", 0, *way)
        assert await process.exit_code() != 0
        assert "%40" in process.log
        assert "MARKER" not in process.log + process.output


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{right}", ""),
        ("postgresql://{user}@{address}/{name}", ""),
        ("postgresql://{user}:MARKER@{address}/{name}", "password authentication failed"),
        ("postgresql://{user}@{address}/{name}?password=MARKER", "password authentication failed"),
        ("postgresql://{user}@{address}/{name}?password=one&MARKER", "cannot read its URL"),
        ("postgresql://{user}:MARKER%ff@{address}/{name}", "cannot read its URL"),
        ("postgresql://{user}:MARKER@{closed}/{name}", "refused"),
    ],
)
async def test_a_broker_tells_its_store_and_any_trouble_without_the_password(lab, postgres, url, cause):
    right = postgres.new_database()
    parts = {"user": USER, "address": postgres.address, "name": right.rpartition("/")[2]}
    url = url.format(right=right, closed=lab.port().address, **parts)
    broker = await lab.broker("--store", url, env={} if url == right else {"PGPASSWORD": PASSWORD})

    assert cause in await trouble(broker) if cause else not await trouble(broker)
    told = [str(await broker.status()), await lab.run("status", "--broker", broker.address)]
    admin = lab.client((await broker.process.announced("Dashboard")).rstrip("/"))
    told += [(await admin.get("/metrics")).text, broker.process.log, broker.process.output]
    assert f"/{parts['name']}" in broker.process.output
    assert [each for each in told if "MARKER" in each] == []
