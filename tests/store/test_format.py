"""The store's format: the steps that lead to it, what an earlier capq wrote, and backups."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import msgspec
import pytest
import sqlalchemy as sql

from capq.broker.changes.storage import StoreError
from capq.broker.store import memories, reports, roster, tables, usage
from capq.broker.store.database import Database, migrate
from capq.config.broker import is_postgres
from capq.protocol import key_shards
from capq.protocol.messages import Pin, UsageQuery, UsageReport, UsageRow

FORMAT_1 = Path(__file__).with_name("format-1.sql").read_text()
WRITTEN_AT = 1799067700


@contextmanager
def plainly(place):
    """A transaction that capq's own code has not prepared."""
    url = place.replace("postgresql:", "postgresql+psycopg:") if is_postgres(place) else f"sqlite:///{place}"
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        yield connection


def load_format_1(place):
    script = FORMAT_1
    if is_postgres(place):
        script = script.replace(" WITHOUT ROWID", "").replace("/* ", "").replace(" */", "")
    with plainly(place) as connection:
        for statement in script.split(";")[:-1]:
            connection.exec_driver_sql(statement)


def layout(place):
    def of(found, table):
        columns = [
            (each["name"], str(each["type"]), getattr(each["type"], "collation", None), each["nullable"])
            for each in found.get_columns(table)
        ]
        indexes = sorted((each["column_names"], bool(each["unique"])) for each in found.get_indexes(table))
        unique = [each["column_names"] for each in found.get_unique_constraints(table)]
        key = found.get_pk_constraint(table)["constrained_columns"]
        return columns, key, indexes, unique

    with plainly(place) as connection:
        found = sql.inspect(connection)
        return {table: of(found, table) for table in found.get_table_names()}


def contents(place):
    with plainly(place) as connection:
        return {
            name: connection.execute(each.select()).all() for name, each in tables.metadata.tables.items()
        }


def test_the_steps_from_an_empty_database_lead_to_the_tables(new_place, place, database):
    database.read(usage.latest_marks)
    with plainly(stepped := new_place()) as connection:
        migrate(connection)

    assert layout(stepped) == layout(place)
    assert contents(stepped) == contents(place)


def check_whole(database):
    query = UsageQuery(group_by=("hour", "tenant", "key", "model", "pool"), start=WRITTEN_AT)
    row = UsageRow(1799067600, "search", "key_1", "coder", "gpus", 3, 300, 100, 60, 1, 0.25)
    assert database.read(partial(reports.report, query=query, at=WRITTEN_AT)).rows == (row,)
    spent = database.read(partial(usage.spent, at=WRITTEN_AT))
    assert [(each.tokens, each.spend) for each in spent] == [(360, 0.25)] * 3
    assert database.read(usage.latest_marks) == {"session-1": 3}
    news = database.read(partial(roster.news, known_change=None))
    budget = news.tenants["search"].budget
    assert (budget.spend, budget.per, news.tenants["gone"]) == (500, "week", None)
    keys = [each for shard in news.shards for each in key_shards.unpack(shard).items()]
    assert keys == [(b"\7" * 32, key_shards.KeyInfo("key_1", "search", 1899060000))]
    assert database.read(partial(roster.key, key_id="key_1"))["label"] == "ci"
    pin = Pin(0xFFFFFFFFFFFFFF01, "http://gpu-1:8000", "search")
    assert database.read(partial(memories.latest_pins, most=9)) == [pin]
    assert database.read(memories.learned_slots) == {"http://gpu-1:8000": 12}


def test_a_store_of_format_1_opens_whole(new_place, place, database):
    load_format_1(place)
    check_whole(database)
    again = UsageReport(3, "search", requests=1, ended_at=WRITTEN_AT)
    database.write(partial(usage.add, reports={"session-1": [again]}, at=WRITTEN_AT))
    check_whole(database)

    with closing(Database(fresh := new_place())) as other:
        other.read(usage.latest_marks)
    assert layout(place) == layout(fresh)


def test_a_frontends_file_of_format_1_is_read_whole():
    line = (
        '{"serial":1,"tenant":"t","pool":"p","model":"m","requests":2,"prompt_tokens":3,"cached_tokens":4,'
        '"output_tokens":5,"key":"k","ended_at":6.5,"estimated_requests":7,"was_released":true}'
    )
    expected = UsageReport(1, "t", "p", "m", 2, 3, 4, 5, "k", 6.5, 7, True)
    assert msgspec.json.decode(line, type=UsageReport) == expected


@pytest.mark.parametrize("is_open", [False, True], ids=["at the start", "while it is open"])
def test_a_newer_format_is_left_alone(place, database, is_open):
    load_format_1(place)
    if is_open:
        check_whole(database)
    with plainly(place) as connection:
        connection.execute(tables.version.update().values(version_num="99"))
    before = layout(place), contents(place)

    for transaction in (database.read, database.write):
        with pytest.raises(StoreError, match="only a newer capq knows"):
            transaction(partial(memories.forget_old, at=2**40))

    assert (layout(place), contents(place)) == before


def test_a_damaged_value_is_a_failure_of_the_store(place, database):
    load_format_1(place)
    database.write(lambda connection: connection.execute(tables.pins.update().values(key="?")))

    with pytest.raises(StoreError, match="damaged"):
        database.read(partial(memories.latest_pins, most=9))


def test_brokers_may_create_one_database_at_once(postgres):
    databases = [Database(url) for url in [postgres.new_database()] * 4]

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda each: each.read(usage.latest_marks), databases)) == [{}] * 4

    for each in databases:
        each.close()


def test_a_database_that_cannot_hold_every_name_is_refused(postgres):
    with pytest.raises(StoreError, match="ENCODING 'UTF8'"):
        Database(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")).read(usage.latest_marks)


def test_a_backup_as_the_docs_make_it_is_whole(request, new_place, place, database):
    load_format_1(place)
    check_whole(database)
    copy = new_place()

    if is_postgres(place):
        programs = request.getfixturevalue("postgres").programs
        dump = subprocess.check_output([programs / "pg_dump", "--table", "capq_*", place])
        subprocess.check_output([programs / "psql", "-X", "-v", "ON_ERROR_STOP=1", copy], input=dump)
    else:
        with closing(sqlite3.connect(place)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)

    with closing(Database(copy)) as restored:
        check_whole(restored)
