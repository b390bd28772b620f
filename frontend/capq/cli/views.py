"""The broker's answers, laid out for a terminal. status_view.py has the status."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table

from capq.protocol.messages import Outcome
from capq.v1 import broker_pb2 as pb

PIPED_WIDTH = 200

_NO_CONTROLS = dict.fromkeys(code for code in (*range(0x20), *range(0x7F, 0xA0)) if code != ord("\n"))
_OUTCOMES = {
    Outcome.UNSPECIFIED: "ended: the client left, or made a mistake",
    Outcome.SERVED: "served",
    Outcome.FAILED: "failed: a server error, a cut answer or a timer",
    Outcome.REFUSED: "refused: the replica said that it is full",
    Outcome.UNREACHABLE: "unreachable: the frontend could not connect",
}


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


def explanation(answer: pb.ExplainResponse) -> RenderableType:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    prompt = f", with a prompt of about {answer.prompt_tokens:,} tokens" if answer.prompt_tokens else ""
    facts.add_row("Request", f"{answer.request_id} in pool {answer.pool}{prompt}")
    were_resumed = [*(each.resumed for each in answer.earlier_attempts), answer.resumed]
    for number, attempt in enumerate(answer.earlier_attempts, start=1):
        then = "resumed" if were_resumed[number] else "retried"
        facts.add_row(f"Attempt {number}", f"{attempt.replica} {_OUTCOMES[Outcome(attempt.outcome)]}; {then}")
    place = f", number {answer.place_in_queue} in the queue" if answer.place_in_queue else ""
    facts.add_row("State", answer.state + place)
    if answer.state == "finished":
        facts.add_row("Outcome", _OUTCOMES[Outcome(answer.outcome)])
    if answer.not_resumed:
        facts.add_row("Not resumed", answer.not_resumed)
    facts.add_row("Waited", ": ".join(filter(None, [seconds(answer.waited_s), answer.why_waited])))
    if answer.replica:
        facts.add_row("Replica", ": ".join(filter(None, [answer.replica, answer.why_there])))
    if answer.prefill_replica:
        facts.add_row("Prefill on", answer.prefill_replica)
    if not answer.candidates:
        return Sanitized(facts)
    costs = table("Candidate", "Cached tokens", "Wait", "Own prefill", "Decode", "Cost", numbers_from=1)
    has_ranks = any(each.rank for each in answer.candidates)
    for each in answer.candidates:
        name = f"{each.replica} rank {each.rank}" if has_ranks else each.replica
        terms = (each.wait_s, each.prefill_s, each.decode_s, each.cost_s)
        costs.add_row(name, f"{each.cached_tokens:,}", *map(seconds, terms))
    return Sanitized(facts, "", costs)


def table(*columns: str, numbers_from: int | None) -> Table:
    """Makes a borderless table whose columns from index `numbers_from` on are right-aligned."""
    rows = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for index, column in enumerate(columns):
        is_number = numbers_from is not None and index >= numbers_from
        rows.add_column(column, justify="right" if is_number else "left", overflow="fold")
    return rows


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"
