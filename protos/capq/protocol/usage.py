"""Makes the record of what a request has used. A frontend, its access log and the broker all do so here."""

from __future__ import annotations

from typing import Final

from msgspec.structs import replace

from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.enums import Outcome
from capq.protocol.messages import Acquire, Release, UsageReport

ASSUMED_OUTPUT_TOKENS: Final = 256  # Of an answer that nobody has counted.
MAX_LINES: Final = 100_000  # Past this, the further keys and models of a tenant share one line.

Lines = dict[tuple[str, str, str, str, int, bool], UsageReport]
"""Usage that is added up by hour, tenant, key, model and pool."""


def assumed_output(acquire: Acquire, usual_tokens: float = ASSUMED_OUTPUT_TOKENS) -> float:
    """Guesses at the length of an answer. `max_tokens` is only a cap, since clients set it far too high."""
    each = min(usual_tokens, float(acquire.max_tokens)) if acquire.max_tokens else usual_tokens
    return each * (acquire.sequences or 1) if acquire.generates else 0.0


def report_of(acquire: Acquire, release: Release, at: float) -> UsageReport:
    """Gives the usage of a lease that is not free, with estimates in place of the counts that it lacks."""
    prompt, output, is_served = (
        release.prompt_tokens,
        release.output_tokens,
        release.outcome is Outcome.SERVED,
    )
    is_counted = is_served and prompt > 0 and (output > 0 or not acquire.generates)
    if is_served and not (prompt or output):
        output = int(assumed_output(acquire))
    prompt = prompt or round(acquire.prompt_bytes / BYTES_PER_TOKEN)
    cached, estimated = min(release.cached_tokens, prompt), 0 if is_counted else 1
    tenant, pool, model = acquire.tenant, acquire.pool, release.model
    return UsageReport(
        release.serial, tenant, pool, model, 1, prompt, cached, output, acquire.key, at, estimated
    )


def add_line(lines: Lines, report: UsageReport) -> None:
    key, model = (report.key, report.model) if len(lines) < MAX_LINES else ("", "")
    place = report.tenant, key, model, report.pool, int(report.ended_at) // 3600, report.was_released
    if (line := lines.get(place)) is None:
        lines[place] = replace(report, key=key, model=model)
        return
    line.requests += report.requests
    line.prompt_tokens += report.prompt_tokens
    line.cached_tokens += report.cached_tokens
    line.output_tokens += report.output_tokens
    line.estimated_requests += report.estimated_requests
    line.spend += report.spend
    line.ended_at = max(line.ended_at, report.ended_at)
