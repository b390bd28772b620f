"""Whatever is written, however often, a report is the plain sum of the requests."""

import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

import pytest
import sqlalchemy as sql

from capq.broker.store import memories, reports, tables, usage
from capq.broker.store.database import Database, storable
from capq.broker.store.usage import NAMES, SUMS
from capq.limits.periods import DAY_S, HOUR_S, end_of, start_of
from capq.protocol.messages import Pin, UsageQuery, UsageReport

NOW = int(datetime(2028, 3, 9, 13, 20, tzinfo=UTC).timestamp())
CHOICES = {"tenant": ["a", "B", "é"], "key": ["", "k1", "k2"], "model": ["m", "M"], "pool": ["p", "q"]}


def request(serial, **fields):
    usual = {"tenant": "a", "requests": 1, "prompt_tokens": 10, "ended_at": NOW}
    return UsageReport(serial, **usual | fields)


def add(database, by_session):
    database.write(partial(usage.add, reports=by_session, at=NOW))


def report(database, **query):
    return database.read(partial(reports.report, query=UsageQuery(**query), at=NOW))


def requests_in(database):
    return sum(row.requests for row in report(database).rows)


def test_a_repeated_or_overlapping_write_adds_nothing(database):
    sent = [request(serial) for serial in range(1, 11)]

    for part, expected in [(sent[:4], 4), (sent[:4], 4), (sent[2:7], 7), (sent[:2], 7), (sent, 10)]:
        add(database, {"one": part})
        assert requests_in(database) == expected
    add(database, {"one": sent, "other": sent[:3]})

    assert requests_in(database) == 13
    assert database.read(usage.latest_marks) == {"one": 10, "other": 3}


def test_brokers_that_write_the_same_at_once_count_it_once(place, database):
    sent = [request(serial) for serial in range(1, 21)]
    assert requests_in(database) == 0

    def broker(step):
        own = Database(place)
        for end in range(step, len(sent) + 1, step):
            add(own, {"one": sent[:end]})
        own.close()

    with ThreadPoolExecutor() as threads:
        list(threads.map(broker, [1, 2, 4]))

    assert requests_in(database) == len(sent)


def test_a_write_that_fails_leaves_neither_usage_nor_its_mark(database):
    def fail(connection):
        usage.add(connection, {"one": [request(1)]}, NOW)
        raise LookupError

    with pytest.raises(LookupError):
        database.write(fail)

    assert (requests_in(database), database.read(usage.latest_marks)) == (0, {})


def some_moment(rng):
    """Moments crowd around now, and around the ends of what is kept by the hour and by the day."""
    near = rng.choice([NOW, usage.kept_since("hour", NOW), usage.kept_since("day", NOW)])
    moment = near + int(rng.uniform(-1, 1) * rng.choice([2 * HOUR_S, 3 * DAY_S, 70 * DAY_S]))
    return start_of(rng.choice(["hour", "day", "month"]), moment) if rng.random() < 0.3 else moment


def some_request(rng, serial):
    names = {name: rng.choice(each) for name, each in CHOICES.items()}
    counts = {name: rng.randrange(1, 1000) for name in SUMS} | {"spend": rng.randrange(100) / 64}
    return UsageReport(serial, ended_at=min(some_moment(rng), NOW), **names, **counts)


def some_query(rng):
    start, end = sorted([some_moment(rng), some_moment(rng)])
    group_by = rng.sample(NAMES, rng.randrange(5)) + rng.choice([[], [], ["hour"], ["day"], ["month"]])
    filters = {
        f"{name}s": tuple(rng.sample(each, rng.randrange(1, 3)))
        for name, each in CHOICES.items()
        if rng.random() < 0.25
    }
    return {"start": start, "end": rng.choice([end + 1, end + 1, 0]), "group_by": tuple(group_by), **filters}


def plain_sum(sent, query, start, end):
    bucket = next((each for each in query["group_by"] if each not in NAMES), None)
    sums = defaultdict(lambda: [0] * len(SUMS))
    for each in sent:
        is_wanted = all(getattr(each, name) in query.get(f"{name}s", CHOICES[name]) for name in NAMES)
        if is_wanted and start <= each.ended_at < end:
            names = [getattr(each, name) if name in query["group_by"] else "" for name in NAMES]
            group = sums[start_of(bucket, each.ended_at) if bucket else 0, *names]
            for index, name in enumerate(SUMS):
                group[index] += getattr(each, name)
    return [(*group, *counts) for group, counts in sorted(sums.items())]


def finest(moment):
    return next((each for each in ("hour", "day") if moment >= usage.kept_since(each, NOW)), "month")


@pytest.mark.parametrize("is_folded", [False, True], ids=["whole", "folded"])
def test_reports_equal_a_plain_sum(database, is_folded):
    rng = random.Random(is_folded)
    sent = [some_request(rng, serial) for serial in range(1, 401)]
    for end in range(100, len(sent) + 1, 100):
        add(database, {"one": sent[:end]})

    def fold(connection):
        while not usage.fold_some(connection, NOW):
            pass

    if is_folded:
        database.write(fold)
        columns = tables.usage.c
        oldest = sql.select(columns.period, sql.func.min(columns.start)).group_by(columns.period)
        starts = dict(database.read(lambda connection: connection.execute(oldest).all()))
        assert all(starts[each] >= usage.kept_since(each, NOW) for each in ("hour", "day"))

    for _ in range(150):
        query = some_query(rng)
        lost = {"hour": set(), "day": {"hour"}, "month": {"hour", "day"}}[finest(query["start"])]
        if lost & set(query["group_by"]):
            with pytest.raises(reports.BadQuery, match="is kept by the"):
                report(database, **query)
            continue
        table, last = report(database, **query), (query["end"] or max(NOW, query["start"]) + 1) - 1
        assert table.start == start_of(finest(query["start"]), query["start"]), query
        assert table.end == end_of(finest(last), last), query
        rows = [tuple(getattr(row, name) for name in ("start", *NAMES, *SUMS)) for row in table.rows]
        assert rows == plain_sum(sent, query, table.start, table.end), query


def test_budgets_read_the_day_the_week_and_the_month(database):
    days_ago = [0, 1, 5, 20]  # It is Thursday the 9th.
    sent = [request(n + 1, ended_at=NOW - each * DAY_S, spend=0.5) for n, each in enumerate(days_ago)]
    add(database, {"one": sent})

    spent = database.read(partial(usage.spent, at=NOW))

    found = {each.period: (each.tokens, each.spend) for each in spent}
    assert found == {"day": (10, 0.5), "week": (20, 1.0), "month": (30, 1.5)}


def test_odd_names_are_stored_and_found(database):
    noise = "".join(random.Random(0).choices([chr(each) for each in range(0x4E00, 0x9000)], k=50_000))
    names = ["a\0b", noise, "'); DROP TABLE capq_usage; --", '"%s" %(x)s :y \\', "\ud800", "😀", " ", "007"]

    for name in names:
        add(database, {name: [request(1, **dict.fromkeys(NAMES, name))]})
        database.write(partial(memories.write_pins, pins={2**64 - 1: Pin(2**64 - 1, "u", name)}, at=NOW))
        database.write(partial(memories.write_slots, slots={name: 3}, at=NOW))

    for name in names:
        (row,) = report(database, group_by=NAMES, tenants=(name,), models=(name,)).rows
        assert (row.tenant, row.pool, row.requests) == (storable(name), storable(name), 1)
    assert [storable(name) for name in names[2:4]] == names[2:4]
    assert database.read(partial(memories.latest_pins, most=5)) == [Pin(2**64 - 1, "u", "a\ufffdb")]


def test_an_absurd_count_does_not_stop_the_writes(database):
    for serial in (1, 2):
        add(database, {"one": [request(serial, prompt_tokens=2**64 - 1)]})

    assert requests_in(database) == 2
