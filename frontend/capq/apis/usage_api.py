"""OpenAI's usage API: reads a request for one page of buckets, and writes that page from rows of usage.

A project is a tenant, and a line item is a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

from capq.apis.errors import HttpError, malformed
from capq.protocol.messages import UsageQuery, UsageRow

MAX_DIGITS = 11
_CURSOR = "page_"
_PAGING = ("start_time", "end_time", "bucket_width", "limit", "page", "group_by")


class _Width(NamedTuple):
    period: str
    seconds: int
    usual_limit: int
    max_limit: int


class _Report(NamedTuple):
    widths: Mapping[str, _Width]
    groups: Mapping[str, str]  # Each field that it can be grouped by, with capq's name for that.
    model_filter: str
    sums: Callable[[UsageRow], dict[str, object]]


def _completions(row: UsageRow) -> dict[str, object]:
    return {
        "object": "organization.usage.completions.result",
        "input_tokens": row.prompt_tokens,
        "input_cached_tokens": row.cached_tokens,
        "output_tokens": row.output_tokens,
        "num_model_requests": row.requests,
    }


def _costs(row: UsageRow) -> dict[str, object]:
    # Prices are in any one currency, and capq is not told which.
    return {"object": "organization.costs.result", "amount": {"value": row.spend, "currency": None}}


_OWNERS = {"project_id": "tenant", "api_key_id": "key"}
REPORTS = {
    "/v1/organization/usage/completions": _Report(
        {"1d": _Width("day", 86_400, 7, 31), "1h": _Width("hour", 3600, 24, 168)},
        _OWNERS | {"model": "model"},
        "models",
        _completions,
    ),
    "/v1/organization/costs": _Report(
        {"1d": _Width("day", 86_400, 7, 180)}, _OWNERS | {"line_item": "model"}, "line_items", _costs
    ),
}


class UsagePage:
    """The buckets that one request asks for. They are whole hours or days, and none is in the future."""

    def __init__(self, path: str, query_string: bytes, now: int) -> None:
        """Reads and checks a request's query. Raises HttpError."""
        self._report = report = REPORTS[path]
        self._given: dict[str, list[str]] = {}
        for name, value in parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True):
            self._given.setdefault(name.removesuffix("[]"), []).append(value)
        filters = ("project_ids", "api_key_ids", report.model_filter)
        if unknown := [name for name in self._given if name not in _PAGING + filters]:
            raise _not_recorded("filter by", unknown[0], filters)
        self._groups = {name for each in self._given.get("group_by", ()) for name in each.split(",")}
        if unknown := sorted(self._groups - report.groups.keys()):
            raise _not_recorded("group by", unknown[0], report.groups)
        if not (width := report.widths.get(self._given.get("bucket_width", ["1d"])[-1])):
            raise malformed(f"bucket_width must be {' or '.join(report.widths)}; capq keeps no minutes")
        self._width = width
        self._starts, self._has_more = self._buckets(now)

    def query(self, tenant: str) -> UsageQuery | None:
        """Asks for this tenant's usage and no other's. None says that there is nothing to ask for."""
        given, starts = self._given, self._starts
        if not starts or tenant not in given.get("project_ids", [tenant]):
            return None
        return UsageQuery(
            start=starts[0],
            end=starts[-1] + starts.step,
            group_by=(self._width.period, *sorted(self._report.groups[name] for name in self._groups)),
            tenants=(tenant,),
            keys=tuple(given.get("api_key_ids", ())),
            models=tuple(given.get(self._report.model_filter, ())),
        )

    def document(self, rows: Iterable[UsageRow]) -> dict[str, object]:
        report, step = self._report, self._starts.step
        results: dict[int, list[dict[str, object]]] = {}
        for row in rows:
            names = {field: getattr(row, own) or None for field, own in report.groups.items()}
            results.setdefault(row.start, []).append(report.sums(row) | names)
        buckets = [
            {"object": "bucket", "start_time": at, "end_time": at + step, "results": results.get(at, [])}
            for at in self._starts
        ]
        next_page = f"{_CURSOR}{self._starts[-1] + step}" if self._has_more else None
        return {"object": "page", "data": buckets, "has_more": self._has_more, "next_page": next_page}

    def _buckets(self, now: int) -> tuple[range, bool]:
        width = self._width
        if "start_time" not in self._given:
            raise malformed("start_time is needed, in Unix seconds")
        start, end = self._number("start_time", 0), self._number("end_time", now + 1)
        if "end_time" in self._given and end <= start:
            raise malformed("end_time must be after start_time")
        if not 1 <= (limit := self._number("limit", width.usual_limit)) <= width.max_limit:
            raise malformed(f"limit must be from 1 to {width.max_limit} for buckets of one {width.period}")
        if cursor := self._given.get("page", [""])[-1]:
            if not (cursor.startswith(_CURSOR) and _is_number(digits := cursor.removeprefix(_CURSOR))):
                raise malformed("page must be the next_page of an earlier answer")
            start = max(start, int(digits))
        starts = range(start - start % width.seconds, min(end, now + 1), width.seconds)
        return starts[:limit], len(starts) > limit

    def _number(self, name: str, default: int) -> int:
        if name not in self._given:
            return default
        if not _is_number(text := self._given[name][-1]):
            raise malformed(f"{name} must be a whole number{', in Unix seconds' * name.endswith('time')}")
        return int(text)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= MAX_DIGITS


def _not_recorded(verb: str, name: str, known: Iterable[str]) -> HttpError:
    return malformed(f"capq does not record {name[:80]!r}; {verb} {', '.join(known)}")
