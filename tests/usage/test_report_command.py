"""`capq usage`, on a store that has a past."""

import csv
import io
import re
import time

import pytest

from capq.broker.store import tables
from capq.broker.store.database import Database, upsert
from capq.broker.store.usage import STORED_PERIODS
from capq.limits.periods import DAY_S, start_of
from testbed.tenants import signed, start, with_keys
from testbed.waiting import eventually
from tests.usage.commands import Commands

pytestmark = pytest.mark.anyio

PAST = start_of("day", time.time() - 60 * DAY_S)
DAY = time.strftime("%Y-%m-%d", time.gmtime(PAST))
JANUARY_2020, FEBRUARY_2020, MARCH_2020 = 1_577_836_800, 1_580_515_200, 1_583_020_800
IN_JANUARY = "usage --from 2020-01 --to 2020-02"
IN_FEBRUARY = "usage --from 2020-02 --to 2020-03"
SUMS = {"requests": 2, "prompt_tokens": 3000, "cached_tokens": 10, "output_tokens": 40, "spend": 0.5}
CONVERTED = ["=1+1", "+1", "-a", "@a", " =a", "\uff1da", "007", "1e5", "1-2", "MARCH1", "Sep-2", "true", "'a"]
KEPT = ['say "hi", twice', "two\nlines", "a[bold]x[/bold]", "marketing-1", "/models/a.gguf", "模型"]
CONTROLS = "a\x1b[2J\rb\u202e"
MANY = 20_000


def stored(at, tenant, model="tiny", periods=("month",), **sums):
    line = {"tenant": tenant, "key": f"key_{len(tenant)}", "model": model, "pool": "gpus"}
    line |= SUMS | {"estimated_requests": 0} | sums
    return [line | {"period": period, "start": start_of(period, at)} for period in periods]


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lines = [
        stored(JANUARY_2020, "ads", "tiny", requests=2**53 + 1),
        stored(JANUARY_2020, "search", "big", estimated_requests=1, spend=0.0012),
        stored(JANUARY_2020, "search", "tiny"),
        *(stored(FEBRUARY_2020, name) for name in [*CONVERTED, *KEPT, CONTROLS]),
        *(stored(MARCH_2020, f"t{number // 20}", f"m{number % 20}") for number in range(MANY)),
        stored(PAST, "past", periods=STORED_PERIODS[1:]),
    ]
    database = Database(str(shared_lab.directory / "store.db"))
    database.write(lambda connection: upsert(connection, tables.usage, [r for rows in lines for r in rows]))
    database.close()
    return await start(
        shared_lab,
        pools={"gpus": {"replicas": [await shared_lab.replica()]}},
        prices={"tiny": {"input": 1000, "output": 2000}},
        tenants=with_keys(live={"budget": {"spend": 500}}, trial={"budget": {"tokens": 2000, "per": "day"}}),
        broker={"store": database.shown},
    )


@pytest.fixture
def capq(stack):
    return Commands(stack)


async def test_json_has_the_figures_of_an_answer_as_numbers(stack, capq):
    told = (await stack.client().post(headers=signed("live"))).json["usage"]
    prompt, output = told["prompt_tokens"], told["completion_tokens"]

    async def rows():  # A month may end meanwhile.
        return (await capq.json("usage --from yesterday"))["rows"]

    assert await eventually(rows) == [
        {"tenant": "live", "model": "tiny", "requests": 1, "prompt_tokens": prompt, "cached_tokens": 0}
        | {"output_tokens": output, "estimated_requests": 0}
        | {"spend": pytest.approx(prompt / 1000 + output / 500)}
    ]
    (row,) = (await capq.json("usage --from 24h --by hour"))["rows"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:00Z", row["hour"])


async def test_by_default_it_is_this_month_and_json_is_all_that_is_printed(capq):
    process = await capq.run("usage --json --tenant past")

    assert (process.output, process.log) == ('{"rows": []}\n', "")
    assert re.match(r"There is no usage from \d{4}-\d\d-01 00:00", await capq.output("usage --tenant past"))


async def test_a_table_has_its_span_a_total_and_marks_for_estimates(capq):
    output = await capq.output("usage --from 2020-01-04 --to 2020-01-05 --tenant search")

    assert output.splitlines() == [
        "Usage from 2020-01-01 00:00 until 2020-02-01 00:00 UTC",
        "",
        "Tenant  Model  Requests  Prompt  Cached  Output    Spend",
        "search  big           2  ~3,000     ~10     ~40  ~0.0012",
        "search  tiny          2   3,000      10      40   0.5000",
        "Total                 4  ~6,000     ~20     ~80  ~0.5012",
        "",
        "~ includes estimates: no engine gave the tokens of 1 of the requests.",
    ]


async def test_a_script_is_told_of_a_span_that_was_widened(capq):
    assert "runs from 2020-01-01 00:00" in (await capq.run("usage --from 2020-01-04 --to 2020-02 --csv")).log
    assert (await capq.run(IN_JANUARY, "--csv")).log == ""


async def test_rows_follow_the_order_of_the_groups_and_always_have_the_same_keys(capq):
    rows = (await capq.json(IN_JANUARY, "--by", "model,tenant"))["rows"]
    (total,) = (await capq.json(IN_JANUARY, "--by", "none"))["rows"]
    (daily,) = (await capq.json(f"usage --from {DAY} --tenant past --by day,key,pool"))["rows"]

    assert [row["model"] + row["tenant"] for row in rows] == ["bigsearch", "tinyads", "tinysearch"]
    assert (total["tenant"], total["model"], total["requests"]) == ("", "", 2**53 + 5)
    names = {"tenant": "", "model": "", "day": DAY, "key": "key_4", "pool": "gpus"}
    assert daily == names | SUMS | {"estimated_requests": 0}


@pytest.mark.parametrize(
    ("filters", "count"),
    [("--tenant ads --tenant search", 3), ("--model big", 1), ("--key key_6", 2), ("--pool cloud", 0)],
)
async def test_filters_narrow_it(capq, filters, count):
    assert len((await capq.json(f"{IN_JANUARY} {filters}"))["rows"]) == count


@pytest.mark.parametrize("span", ["--to 2020-02", "--from 1970-01 --to 2020-02"])
async def test_it_reaches_back_to_the_first_usage(capq, span):
    assert len((await capq.json(f"usage {span}"))["rows"]) == 3


async def test_names_stay_text(capq):
    as_json, as_table = await capq.json(IN_FEBRUARY), await capq.output(IN_FEBRUARY)
    header, *rows = csv.reader(io.StringIO(await capq.output(IN_FEBRUARY, "--csv", "--by", "tenant")))

    assert {row["tenant"] for row in as_json["rows"]} == {*CONVERTED, *KEPT, CONTROLS}
    assert (
        ",".join(header)
        == "tenant,requests,prompt_tokens,cached_tokens,output_tokens,estimated_requests,spend"
    )
    assert {row[0] for row in rows} == {*(f"'{name}" for name in CONVERTED), *KEPT, r"a\x1b[2J\rb\u202e"}
    assert rows[0][1:] == ["2", "3000", "10", "40", "0", "0.5"]
    assert all(line.isprintable() for line in as_table.split("\n"))
    assert all(f"\n{name} " in as_table for name in (r"two\nlines", "a[bold]x[/bold]", r"a\x1b[2J\rb\u202e"))


@pytest.mark.parametrize(("form", "line"), [("--json", '"tenant"'), ("--csv", '\n"t'), ("", "\nt")])
async def test_many_rows_are_all_printed(capq, form, line):
    assert (await capq.output(f"usage --from 2020-03 --to 2020-04 {form}")).count(line) == MANY


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--from soon", "'--from': expected a time such as 2027-01"),
        ("--from 2020-01 --to 2020-01", "It is exclusive"),
        ("--by team", "cannot group by 'team'"),
        ("--by day,hour", "only one of"),
        ("--from 2020-01 --by hour", "usage is kept by the hour only since"),
        ("--json --csv", "Choose one"),
        ("--tenant \udcff", "not valid UTF-8"),
    ],
)
async def test_a_bad_question_gets_a_short_message(capq, arguments, message):
    assert message in await capq.error(f"usage {arguments}")


async def test_status_shows_each_budget(capq):
    output = await capq.output("status")

    assert re.search(r"live +500\.00 a month +\d{4}-\d\d-01 ", output)
    assert re.search(r"trial +2,000 tokens a day +[\d-]+ +0 +0 +0%", output)
    assert "Store" not in output
