"""The broker's answers, laid out for a terminal. status_view.py has the status."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from capq.cli.long_table import INDENT, LongTable
from capq.v1 import broker_pb2 as pb

PIPED_WIDTH = 200

_NO_CONTROLS = dict.fromkeys(code for code in (*range(0x20), *range(0x7F, 0xA0)) if code != ord("\n"))


def console() -> Console:
    """Makes a console that reads no markup, since the names that it prints come from users."""
    width = None if Console().is_terminal else PIPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


class Sanitized:
    """Strips control characters, with which text from callers or replicas could drive the terminal."""

    def __init__(self, *parts: RenderableType) -> None:
        self._inner = Group(*parts)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for text, style, _ in console.render(self._inner, options):
            yield Segment(text.translate(_NO_CONTROLS), style)


class Shortened:
    """A name on one line. If it is cut to fit, the place where it differs from other names stays in view."""

    def __init__(self, name: str, differs_at: int) -> None:
        self._name, self._differs_at = name, differs_at

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self._name))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        name, width = self._name, options.max_width
        start = min(len(name) - width, self._differs_at - width // 2)
        yield Text(f"…{name[start + 1 :]}" if start > 0 else name, no_wrap=True, overflow="ellipsis")


def explanation(answer: pb.ExplainResponse) -> RenderableType:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    for name, text in _facts(answer):
        if text:
            facts.add_row(name, text)
    if not answer.candidates:
        return Sanitized(facts)
    costs = table("Candidate", "Cached tokens", "Wait", "Own prefill", "Decode", "Cost", numbers_from=1)
    has_ranks = any(each.rank for each in answer.candidates)
    for each in answer.candidates:
        name = f"{each.replica} rank {each.rank}" if has_ranks else each.replica
        terms = (each.wait_s, each.prefill_s, each.decode_s, each.cost_s)
        costs.add_row(name, f"{each.cached_tokens:,}", *map(seconds, terms))
    return Sanitized(facts, "", costs)


def _facts(answer: pb.ExplainResponse) -> Iterator[tuple[str, str]]:
    summary = answer.summary
    pool = f" in pool {answer.pool}" if answer.pool else ""
    prompt = f", with a prompt of about {answer.prompt_tokens:,} tokens" if answer.prompt_tokens else ""
    yield "Request", answer.request_id + pool + prompt
    yield "Tenant", summary.tenant
    yield "Model", summary.model
    yield "Class", "batch: it uses only what other requests leave" * summary.is_batch
    for number, attempt in enumerate(answer.earlier_attempts, start=1):
        text = f"{attempt.replica} {_end(attempt)}; retried"
        yield f"Attempt {number}", text if attempt.replica else f"pool {attempt.pool} {_end(attempt)}"
    place = f", number {answer.place_in_queue} in the queue" if answer.place_in_queue else ""
    yield "State", answer.state + place
    yield "End", _end(summary)
    yield "Waited", _because(seconds(answer.waited_s), answer.why_waited)
    if answer.prefill_replica:
        yield "Prefill", f"{seconds(answer.prefill_s)} on {answer.prefill_replica}"
    yield "Replica", _because(answer.replica, answer.why_there)
    yield "Resumed", "it resumes a stream that an earlier attempt began" * answer.resumed
    yield "Not resumed", answer.not_resumed
    if summary.HasField("first_token_s"):
        yield "First token", f"{seconds(summary.first_token_s)} after its grant"
    if summary.HasField("duration_s"):
        yield "In all", seconds(summary.duration_s)


def _end(attempt: pb.RequestSummary) -> str:
    names = {number: name for name, number in pb.Ending.items() if number}  # A newer broker may know more.
    kind = names.get(attempt.ending, "").removeprefix("ENDING_").replace("_", " ").lower()
    return _because(kind, attempt.why_ended)


def _because(what: str, why: str) -> str:
    return ": ".join(filter(None, [what, why]))


def table(*columns: str, numbers_from: int | None) -> Table:
    """Makes a borderless table whose columns from index `numbers_from` on are right-aligned."""
    rows = LongTable(box=None, header_style="dim", padding=(0, 0, 0, INDENT))
    for index, column in enumerate(columns):
        is_number = numbers_from is not None and index >= numbers_from
        rows.add_column(column, justify="right" if is_number else "left", overflow="fold")
    return rows


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"
