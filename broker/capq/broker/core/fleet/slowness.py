"""Finds the replicas that decode far more slowly than their peers, for a reason other than their load.

A token takes an engine longer the more it runs, but at worst in proportion. So a replica with twice the load
of its peers may take twice as long, before anything counts against it. Prefills hold up decoding, so it is
judged without their time, and against its peers' slowest recent answers. One usual answer clears it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Final

from capq.broker.core.fleet.members import Pool, Replica, SlowDecoding
from capq.broker.core.fleet.pace import ANSWERS, FEWEST_TOKENS, GRACE_S, TimedAnswer
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import BATCH_PRIORITY

SLOWER: Final = 3.0  # Sound GPUs of two generations differ by less.
STILL_SLOWER: Final = 2.0  # This holds for one that is slow already, so that the verdict does not flicker.
NOTICEABLY_SLOWER_S: Final = 0.02  # For each token.
MAX_AGE_S: Final = 600.0  # A slow replica takes minutes for an answer. Without a newer one it is tried anew.
MAX_PEERS: Final = 15
OLDEST_STREAMS: Final = 8


def find_slow(pool: Pool, now: float) -> dict[Replica, SlowDecoding]:
    """Compares each replica with those that have its role and have answered for the same model."""
    replicas = [each for each in pool.replicas if each.state is ReplicaState.UP and not each.allowance]
    groups: dict[tuple[str, str], list[Replica]] = {}
    for replica in replicas:
        for model, answers in replica.pace.answers.items():
            if len(answers) == ANSWERS and now - answers[-1].at < MAX_AGE_S:
                groups.setdefault((replica.role, model), []).append(replica)
    slow: dict[Replica, SlowDecoding] = {}
    for (role, model), group in groups.items():
        peers = {
            each: max(each.pace.answers[model], key=_token_s)
            for each in group[:: len(group) // MAX_PEERS + 1]
        }
        of_all = _median(peers.values())
        for replica in replicas:
            if replica.role != role or (len(peers) == 1 and replica in peers):
                continue
            usual = _median([peers[e] for e in peers if e is not replica]) if replica in peers else of_all
            factor = STILL_SLOWER if replica in pool.slow else SLOWER
            if late := _late_answers(replica, model, usual, factor, now):
                slow[replica] = SlowDecoding(len(late), _median(late).token_s, usual.token_s)
    return slow


def _late_answers(
    replica: Replica, model: str, usual: TimedAnswer, factor: float, now: float
) -> list[TimedAnswer]:
    """Lists its overdue streams and its latest answers back to a usual one, if they are enough to tell."""
    late: list[TimedAnswer] = []
    for work in islice(replica.leases.values(), OLDEST_STREAMS):
        if now - work.granted_at <= GRACE_S:
            break
        most_tokens = work.acquire.max_tokens
        is_timed = work.model == model and work.slots == 1 and work.acquire.priority != BATCH_PRIORITY
        if is_timed and most_tokens >= FEWEST_TOKENS and now - work.first_token_at > GRACE_S:
            at_best = replica.pace.answer(work, most_tokens, now)  # It has not made more than it may.
            if _is_late(at_best, usual, factor):
                late.append(at_best)
    if model in replica.pace.answers:
        for answer in reversed(replica.pace.answers[model]):
            if now - answer.at > MAX_AGE_S or not _is_late(answer, usual, factor):
                break
            late.append(answer)
    return late if len(late) >= ANSWERS else []


def _is_late(answer: TimedAnswer, usual: TimedAnswer, factor: float) -> bool:
    allowed_s = usual.token_s * max(1.0, answer.load / usual.load)
    return answer.own_token_s > max(factor * allowed_s, allowed_s + NOTICEABLY_SLOWER_S)


def _token_s(answer: TimedAnswer) -> float:
    return answer.token_s


def _median(answers: Iterable[TimedAnswer]) -> TimedAnswer:
    ordered = sorted(answers, key=_token_s)
    return ordered[(len(ordered) - 1) // 2]
