"""What befell one request, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from capq.cli.views import Sanitized, seconds, table
from capq.v1 import broker_pb2 as pb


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
