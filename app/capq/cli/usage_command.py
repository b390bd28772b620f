"""The command that reports stored usage."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from capq.cli import moments
from capq.cli.options import broker_option

if TYPE_CHECKING:
    from capq.cli.remote import Remote

NAMES = ("tenant", "key", "model", "pool")
PERIODS = ("hour", "day", "month")


def _moment(text: str) -> int:
    return moments.past(text, time.time())


def _groups(text: str) -> list[str]:
    groups = [*dict.fromkeys(text.lower().replace(",", " ").split())]
    if groups == ["none"]:
        return []
    if unknown := [each for each in groups if each not in NAMES + PERIODS]:
        raise ValueError(f"cannot group by {unknown[0][:40]!r}; choose from {', '.join(NAMES + PERIODS)}")
    if sum(each in PERIODS for each in groups) > 1:
        raise ValueError("group by only one of hour, day and month")
    return groups


@click.command(short_help="Report requests, tokens and spend, by tenant, key, model, pool or time.")
@click.option(
    "--from",
    "start",
    type=_moment,
    metavar="TIME",
    help="The span's start. [default: this-month, or with --to the first usage]",
)
@click.option("--to", "end", type=_moment, metavar="TIME", help="Its end, which is exclusive. [default: now]")
@click.option(
    "--by",
    "groups",
    type=_groups,
    metavar="A,B",
    default="tenant,model",
    show_default=True,
    help=f"Any of {', '.join(NAMES)}, and one of {', '.join(PERIODS)}; or none.",
)
@click.option("--tenant", "tenants", metavar="NAME", multiple=True, help="Only this tenant.")
@click.option("--key", "keys", metavar="ID", multiple=True, help="Only the key with this id.")
@click.option("--model", "models", metavar="NAME", multiple=True, help="Only what this model served.")
@click.option(
    "--pool", "pools", metavar="NAME", multiple=True, help="Only this pool. Each filter may repeat."
)
@click.option("--json", "as_json", is_flag=True, help='Print {"rows": [...]}.')
@click.option(
    "--csv",
    "as_csv",
    is_flag=True,
    help="Print CSV. A name that a spreadsheet would take for a formula, number or date gets a ' in front.",
)
@broker_option
def usage(
    start: int | None,
    end: int | None,
    groups: list[str],
    as_json: bool,
    as_csv: bool,
    remote: Remote,
    **filters: tuple[str, ...],
) -> None:
    """Report stored usage: requests, tokens and spend.

    \b
    A TIME is in UTC unless it names a zone, and a month, week or day stands for its start:
      2027-01, 2027-01-04, 2027-01-04T09:00, 2027-01-04T09:00+02:00
      7d, 24h, 2w (that long ago)
      now, today, yesterday, this-week, last-week, this-month, last-month

    \b
    The span leaves out --to. It is widened to the whole hours, days or months that the store keeps.
      capq usage --from 2027-01 --to 2027-02          January
      capq usage --from last-month --to this-month    last month
    """
    from capq.cli import usage_view

    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    if start and end and end <= start:
        raise click.UsageError("--to must be after --from. It is exclusive: name the start of what follows.")
    query = {"start": start, "end": end, "group_by": groups, **filters}
    table = remote.call("GetUsage", query=query).table
    if as_json or as_csv:
        click.echo((usage_view.as_json if as_json else usage_view.as_csv)(table, groups).encode())
        if (start or 0) > max(table.start, moments.EARLIEST) or (end and end < table.end):
            click.echo(f"Note: the span was widened, and runs {usage_view.span(table)}", err=True)
    else:
        click.echo(usage_view.as_table(table, groups))
