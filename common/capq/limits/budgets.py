"""What a tenant has spent in this day, week and month, and whether its budget allows one more request.

A request starts only while what is spent, plus the most that the running requests could cost, is under the
budget. So only the last one to start can take the tenant past it.
"""

from __future__ import annotations

from typing import Final

from capq.limits.periods import date_of, end_of, start_of
from capq.limits.prices import Price
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import UINT32_MAX, Acquire, Refusal, TenantInfo

PERIODS: Final = ("day", "week", "month")
TEMPLATE_TOKENS: Final = 1024  # What a chat template may add to the text of a prompt.
LONGEST_ANSWER_TOKENS: Final = 1 << 17  # Where neither the request nor its replica tells a limit.


def amount_in_words(limit: float, period: str, *, is_money: bool) -> str:
    return f"{limit:,.15g}{'' if is_money else ' tokens'} a {period}"


class Tally:
    """The tokens and the spend of one period. It starts again when the next period begins."""

    def __init__(self, period: str) -> None:
        self.period = period
        self.starts_at = self.ends_at = -1.0
        self.tokens = self.spend = 0.0

    def add(self, tokens: float, spend: float, at: float) -> None:
        if at >= self.ends_at:
            self.starts_at, self.ends_at = float(start_of(self.period, at)), float(end_of(self.period, at))
            self.tokens = self.spend = 0.0
        if at >= self.starts_at:
            self.tokens += tokens
            self.spend += spend


class Reservation:
    """The most that one running request could cost."""

    def __init__(self, tokens: float, spend: float, prompt_bytes: int) -> None:
        self.tokens = tokens
        self.spend = spend
        self.prompt_bytes = prompt_bytes


class Budget:
    """One tenant's tallies, and its limit if it has one. Each time is in Unix seconds."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.tallies = [Tally(period) for period in PERIODS]
        self.tally = self.tallies[-1]  # The one that the limit is for.
        self.is_set = self.is_money = False
        self.limit = 0.0
        self.is_known = True  # Else the tallies lack what is in the store.
        self._reservations = 0
        self._reserved_tokens = self._reserved_spend = 0.0
        self._unseen_tokens = TEMPLATE_TOKENS  # The most by which a prompt's tokens have passed its bytes.

    def configure(self, tenant: TenantInfo) -> None:
        self.is_set = bool(tenant.budget_per)
        self.is_money, self.limit = tenant.budget_is_money, tenant.budget
        self.tally = self.tallies[PERIODS.index(tenant.budget_per or "month")]

    def add(self, tokens: float, spend: float, at: float) -> None:
        for tally in self.tallies:
            tally.add(tokens, spend, at)

    def forget_spent(self) -> None:
        for tally in self.tallies:
            tally.tokens = tally.spend = 0.0

    def spent(self, at: float) -> float:
        tally = self.tally
        tally.add(0.0, 0.0, at)
        return tally.spend if self.is_money else tally.tokens

    @property
    def reserved(self) -> float:
        return self._reserved_spend if self.is_money else self._reserved_tokens

    def covers(self, price: Price) -> bool:
        """Says whether requests at this price count against the limit."""
        return self.is_set and not (self.is_money and price.is_free)

    def has_room(self, at: float) -> bool:
        return self.is_known and self.spent(at) + self.reserved < self.limit

    def refusal(self, lease: int, at: float) -> Refusal | None:
        """Refuses a request that no wait could help."""
        if not self.is_known:
            cause = (
                f"the store is away, so it is not known what tenant {self.tenant!r} has left of its budget"
            )
            return Refusal(lease, RefusalReason.STORE_AWAY, cause)
        if self.spent(at) < self.limit:
            return None
        amount = amount_in_words(self.limit, self.tally.period, is_money=self.is_money)
        renewal = date_of(self.tally.ends_at)
        cause = f"tenant {self.tenant!r} has spent its budget of {amount}, which renews on {renewal} (UTC)"
        return Refusal(lease, RefusalReason.INSUFFICIENT_QUOTA, cause)

    def reserve(self, acquire: Acquire, price: Price, context_length: int) -> Reservation:
        """Holds back a request's worst case. No token of a text is shorter than a byte."""
        longest, sequences = context_length or LONGEST_ANSWER_TOKENS, acquire.sequences or 1
        size = max(acquire.prompt_bytes, acquire.body_bytes)
        prompt = size + self._unseen_tokens + (longest if acquire.pin else 0)
        prompt = min(prompt, context_length * sequences) if context_length else prompt
        output = (acquire.max_tokens or longest) * sequences if acquire.generates else 0
        # No report has more, and a larger sum would round the other reservations away.
        prompt, output = min(prompt, UINT32_MAX), min(output, UINT32_MAX)
        spend = prompt * max(price.input, price.cached) + output * price.output
        self._reservations += 1
        self._reserved_tokens += prompt + output
        self._reserved_spend += spend
        return Reservation(float(prompt + output), spend, 0 if acquire.pin else size)

    def free(self, reservation: Reservation, prompt_tokens: int) -> None:
        """Ends a reservation, and learns how much an image or a template can add to a prompt's text."""
        self._reservations -= 1
        self._reserved_tokens -= reservation.tokens
        self._reserved_spend = self._reserved_spend - reservation.spend if self._reservations else 0.0
        if reservation.prompt_bytes:
            self._unseen_tokens = max(self._unseen_tokens, prompt_tokens - reservation.prompt_bytes)
