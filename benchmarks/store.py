"""A broker on a large store: `python -m benchmarks.store`.

The store is as full as it can be: every tenant uses every model in every hour of a year, and only the rows
that folding keeps are there. A stall is the longest wait for a health check that is sent every 5 ms.
"""

import asyncio
import contextlib
import statistics
import tempfile
from hashlib import sha256
from pathlib import Path
from time import monotonic, time

import anyio
import click
import grpc
import sqlalchemy as sql
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.size import sized
from capq.broker.store import roster, tables, usage
from capq.broker.store.database import Database
from capq.config.tenants import TenantConfig
from capq.limits.periods import DAY_S, end_of, start_of
from capq.net.tls import TlsFiles
from capq.protocol.key_shards import shard_of
from capq.protocol.messages import KeyShard, Routes
from capq.session.driver import SessionDriver
from capq.session.grpc_transport import GrpcTransport
from capq.v1 import broker_pb2
from capq.v1.usage_pb2 import UsageQuery
from testbed.lab import Lab
from testbed.outside.postgres import Postgres
from testbed.waiting import eventually

REPEATS = sized(3, 1)
COPY_OF_FIRST = sql.text(
    "INSERT INTO capq_usage SELECT :period, :start, tenant, key, model, pool, requests, prompt_tokens,"
    " cached_tokens, output_tokens, estimated_requests, spend FROM one_period ORDER BY tenant, key, model"
)


def fill_usage(database, tenants, models, at):
    """Gives the number of rows."""
    line = "SELECT :tenant, :key, :model, 'gpus', 1200, 2400000, 1500000, 360000, 3, 0.8125"
    names = [
        {"tenant": f"tenant-{t:04}", "key": f"key_{t:016x}", "model": f"model-{m:02}-instruct"}
        for t in range(tenants)
        for m in range(models)
    ]

    def fill(connection):
        columns, periods = ", ".join(usage.NAMES + usage.SUMS), 0
        connection.exec_driver_sql(f"CREATE TEMP TABLE one_period AS SELECT {columns} FROM capq_usage")
        connection.execute(sql.text(f"INSERT INTO one_period {line}"), names)
        for period in sorted(usage.STORED_PERIODS):
            kept_since = usage.kept_since(period, at) if period in usage.KEPT_DAYS else 0
            start = start_of(period, max(at - 365 * DAY_S, kept_since))
            while start <= at:
                connection.execute(COPY_OF_FIRST, {"period": period, "start": start})
                start, periods = end_of(period, start), periods + 1
        if not database.file:
            connection.exec_driver_sql("ANALYZE")  # As autovacuum does.
        return periods * len(names)

    return database.write(fill)


def fill_roster(database, tenants, keys):
    def fill(connection):
        for number in range(tenants):
            settings = TenantConfig(budget={"spend": 1e9, "per": "month"})
            roster.set_tenant(connection, f"tenant-{number:04}", settings)
        times = dict.fromkeys(("created_at", "expires_at", "revoked_at", "last_used_at"), 0)
        for first in range(0, keys, 10_000):
            digests = {n: sha256(b"%d" % n).digest() for n in range(first, min(first + 10_000, keys))}
            rows = [
                {"id": f"key_{n:016x}", "hash": each.hex(), "shard": shard_of(each), "change": 1}
                | {"tenant": f"tenant-{n % tenants:04}", "label": "", **times}
                for n, each in digests.items()
            ]
            connection.execute(tables.keys.insert(), rows)

    database.write(fill)


def size_of(database):
    if database.file:
        return database.file.stat().st_size
    return database.read(lambda each: each.scalar(sql.text("SELECT pg_database_size(current_database())")))


async def measure(name, channel, work, repeats=REPEATS):
    """Prints the median time of some work, the longest stall meanwhile, and what the work says of itself."""
    check, waits, times = health_pb2_grpc.HealthStub(channel).Check, [0.0], []

    async def keep_checking():
        while True:
            sent_at = monotonic()
            try:
                await check(health_pb2.HealthCheckRequest())
            finally:
                waits.append(monotonic() - sent_at)
            await anyio.sleep(0.005)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_checking)
        for _ in range(repeats):
            started_at = monotonic()
            remark = await work()
            times.append(monotonic() - started_at)
        tasks.cancel_scope.cancel()
    print(f"{name:44} {statistics.median(times) * 1000:6.0f} ms, stall {max(waits) * 1000:4.0f} ms  {remark}")


@contextlib.asynccontextmanager
async def started(lab, name, place):
    started_at = monotonic()
    broker = await lab.broker("--store", place)
    print(f"{name:44} {(monotonic() - started_at) * 1000:6.0f} ms, {broker.process.memory / 1e6:.0f} MB")
    assert not (store := (await broker.status()).store).trouble, store
    await broker.until(recovering=False)
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(broker.address, options) as channel:
        await channel.channel_ready()
        yield broker, channel
    broker.process.kill()


async def measure_reports(channel, at):
    get_usage = channel.unary_unary(
        f"/{broker_pb2.DESCRIPTOR.services_by_name['BrokerService'].full_name}/GetUsage"
    )
    end = start_of("month", at)
    month, by_both = {"start": start_of("month", end - 1), "end": end}, ["tenant", "model"]
    queries = {
        "Last month, by tenant and model": UsageQuery(**month, group_by=by_both),
        "This month, by tenant and model": UsageQuery(group_by=by_both),
        "One tenant's month, by day": UsageQuery(**month, group_by=["day"], tenants=["tenant-0001"]),
        "Last month, by day": UsageQuery(**month, group_by=["day"]),
        "The last 30 days, by tenant and model": UsageQuery(start=at - 30 * DAY_S, group_by=by_both),
    }
    for name, query in queries.items():

        async def ask(query=query):
            answer = await get_usage(broker_pb2.GetUsageRequest(query=query).SerializeToString())
            return f"{len(broker_pb2.GetUsageResponse.FromString(answer).table.rows):,} rows"

        await measure(name, channel, ask)


async def measure_keys(broker, channel):
    """Joins as a frontend's worker does, and counts the keys' bytes that reach it."""
    received, transport = [], GrpcTransport([broker.address], None, TlsFiles())

    def counting(opened, send):
        receive = opened(send)
        return lambda messages: (received.extend(messages), receive(messages))

    def key_bytes():
        count = sum(len(each.packed) for each in received if isinstance(each, KeyShard))
        received.clear()
        return f"{count:,} bytes of keys"

    driver = SessionDriver(
        lambda opened: transport(lambda send: counting(opened, send)), "wait", frontend=True
    )

    async def join():
        tasks.start_soon(driver.connector.run)
        await eventually(lambda: any(isinstance(each, Routes) for each in received))
        return key_bytes()

    async def create_key():
        await broker.call("CreateKey", tenant="tenant-0001")
        return key_bytes()

    async with anyio.create_task_group() as tasks:
        await measure("A frontend joins", channel, join, repeats=1)
        await measure("A new key, until the frontend has it", channel, create_key)
        tasks.cancel_scope.cancel()


async def run(folder, place, tenants, models, keys):
    lab, at = Lab(folder), int(time())
    try:
        for name in ("Start, making the store", "Start, empty")[: sized(2, 1)]:
            async with started(lab, name, place):
                pass
        with contextlib.closing(Database(place)) as database:
            rows = fill_usage(database, tenants, models, at)
            fill_roster(database, tenants, 0)
            print(f"{tenants:,} tenants, {models} models: {rows:,} rows, {size_of(database) / 1e6:,.0f} MB")
        async with started(lab, "Start, with a year of usage", place) as (_, channel):
            await measure("Nothing", channel, lambda: asyncio.sleep(0.3, ""))
            await measure_reports(channel, at)
        with contextlib.closing(Database(place)) as database:
            fill_roster(database, tenants, keys)
        async with started(lab, f"Start, with {keys:,} keys too", place) as (broker, channel):
            await measure_keys(broker, channel)
    finally:
        await lab.close()


@click.command(help=__doc__)
@click.option("--tenants", default=1000, show_default=True, type=click.IntRange(2))
@click.option("--models", default=20, show_default=True)
@click.option("--keys", default=100_000, show_default=True)
@click.option("--postgres", is_flag=True, help="Use a PostgreSQL of its own, and not SQLite.")
def main(tenants, models, keys, postgres):
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres() if postgres else contextlib.nullcontext() as server,
    ):
        place = server.new_database() if server else f"{folder}/store.db"
        asyncio.run(run(Path(folder), place, tenants, models, keys))


if __name__ == "__main__":
    main()
