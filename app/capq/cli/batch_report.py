"""Puts batches, and what went wrong in them, into words."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from capq.cli.batch_api import RemoteBatch
from capq.cli.batch_files import decoded_lines, line_numbers
from capq.cli.plain_text import table

MAX_NAMED = 10
MAX_CAUSE_LENGTH = 200


class _LineResponse(Struct):
    status_code: int = 0
    body: object = None


class _FailedLine(Struct):
    custom_id: str
    response: _LineResponse | None = None
    error: object = None


def listing(batches: list[RemoteBatch], *, as_json: bool) -> str:
    if as_json:
        return msgspec.json.encode({"data": [each.whole for each in batches]}).decode()
    rows = [["Batch", "Created (UTC)", "State", "Done", "Failed"]]
    for batch in batches:
        created, counts = time.strftime("%Y-%m-%d %H:%M", time.gmtime(batch.created_at)), batch.counts
        rows.append(
            [batch.id, created, batch.state, f"{counts.done:,}/{counts.total:,}", f"{counts.failed:,}"]
        )
    return table(rows, numbers_from=3) if batches else "There are no batches."


def summary(batch: RemoteBatch, output: Path | None, errors: Path | None) -> Iterator[str]:
    counts = batch.counts
    answered = f": {counts.completed:,} of {counts.total:,} lines answered" * (counts.total > 0)
    yield f"Batch {batch.id} {batch.state}{answered}{f', {counts.failed:,} failed' * (counts.failed > 0)}."
    if output:
        yield f"Answers: {output}"
    if errors:
        yield f"Errors:  {errors}"


def refused_lines(batch: RemoteBatch) -> Iterator[str]:
    """Names the first lines for which the input was refused."""
    faults = batch.errors.data if batch.errors else []
    for fault in faults[:MAX_NAMED]:
        yield f"line {fault.line}: " * bool(fault.line) + (fault.message or "no reason was given")
    if len(faults) > MAX_NAMED:
        yield f"and {len(faults) - MAX_NAMED:,} more, which --json lists"


def failed_lines(batch: RemoteBatch, errors: Path, source: Path | None) -> Iterator[str]:
    """Names the first lines of an error file, by their numbers in the input if that is known."""
    failed = islice(decoded_lines(errors, _FailedLine), MAX_NAMED)
    causes = {line.custom_id: _cause(line) for _, line in failed}
    numbers = line_numbers(source, causes) if source else {}
    for name in sorted(causes, key=lambda each: numbers.get(each, 0)):
        yield (
            f"line {numbers[name]} ({name}): {causes[name]}" if name in numbers else f"{name}: {causes[name]}"
        )
    if batch.counts.failed > len(causes):
        yield f"and {batch.counts.failed - len(causes):,} more"


def _cause(line: _FailedLine) -> str:
    """Finds why a line failed. Engines nest their messages in several ways."""
    response = line.response or _LineResponse()
    cause = line.error or response.body
    while isinstance(cause, dict):
        cause = cause.get("error") or cause.get("message")
    status = f"status {response.status_code}" * (response.status_code > 0)
    return ": ".join(filter(None, [status, str(cause or "")[:MAX_CAUSE_LENGTH]]))
