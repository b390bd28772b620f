"""Finds the replicas that pass their probes, but are silent or far slower than their peers.

A replica is judged by its latest requests, open ones included, since one that has hung finishes none. Each
request multiplies the evidence by its time over twice the peers' mean. For a replica that is like its peers,
that product reaches N with a chance of under 1 in N, however the times are spread. So one long answer proves
little, and the slower a replica is, the fewer requests it takes to tell.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from statistics import fmean, median_low
from typing import Any, NamedTuple

from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.fleet.pace import GRACE_S
from capq.broker.core.fleet.stall import SILENCE_HOLDS_S
from capq.broker.core.views.batch_load import expected_prefill_s
from capq.broker.core.views.endings import Ending, ending
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import BATCH_PRIORITY

TOLERATED = 2  # A replica may take this many times as long as its peers without any evidence against it.
PROOF = 1000
PROOF_WHEN_CLOGGED = 100  # A replica that is full and finishes nothing can give no more evidence.
CLEARED_BELOW = 0.2  # Three usual answers in a row bring the product under this, which clears a replica.
SLOWER, NOTICEABLY_SLOWER_S = 3, 0.25
SHORTEST_S = 0.025  # Times under this are noise.
MAX_AGE_S = 60.0
MAX_PEERS = 15
ENOUGH_ANSWERS = 5
# These need no peers. A stream is never silent for long, but a whole answer may take minutes.
SILENT_STREAM_S, SILENT_S = 10.0, 60.0
FAR_LONGER = 30  # A replica with room may be silent for this many of its peers' whole answers.
GIVEN_UP_IN_A_ROW, GIVEN_UP_AFTER_S = 3, 1.0  # A client that leaves sooner has changed its mind.


class Lag(NamedTuple):
    """How far one replica is behind its peers. Its fields are those of the message in broker.proto."""

    requests: int
    unanswered: int
    took_s: float
    usual_s: float
    streams: bool
    per_token: bool = False
    given_up: int = 0
    stopped: bool = False


class _Timing(NamedTuple):
    """The time from a grant to the first token, or to the whole answer if that is not streamed."""

    granted_at: float
    took_s: float
    streams: bool
    is_answered: bool  # If not, it is open or was given up, and would have taken longer.
    is_open: bool
    output_tokens: int
    prefill_s: float


class _Pace(NamedTuple):
    mean_s: float
    output_tokens: float
    answers: int


def lags(pool: Pool, removed: Iterable[Replica], now: float) -> dict[Replica, Lag]:
    """Compares each replica with those that have its role and its first model.

    One that drains or was removed counts too, since its requests may still hang.
    """
    groups: dict[tuple[str, str], list[Replica]] = defaultdict(list)
    for replica in chain(pool.replicas, removed):
        if replica.state in (ReplicaState.UP, ReplicaState.DRAINING):
            groups[replica.role, next(iter(replica.facts.models), "")].append(replica)
    slow = {
        replica: Lag(each.requests, 0, each.token_s, each.usual_s, streams=False, per_token=True)
        for replica, each in pool.slow.items()
    }
    return slow | dict(chain.from_iterable(_lags_among(group, now) for group in groups.values()))


def _lags_among(replicas: list[Replica], now: float) -> Iterator[tuple[Replica, Lag]]:
    used = [each for each in replicas if each.leases or now - each.used_at < MAX_AGE_S]
    peers = {each: _timings(each, now) for each in used[:: len(used) // MAX_PEERS + 1]}
    paces = {streams: _paces(peers, streams) for streams in (True, False)}
    of_all = {streams: _usual(paces[streams], None) for streams in paces}
    for replica in used:
        usual = {each: _usual(paces[each], replica) for each in paces} if replica in peers else of_all
        lag = None
        if _may_lag(replica, usual, now):
            timings = peers.get(replica) or _timings(replica, now)
            is_clogged = _is_full(replica) and now - replica.used_at > GRACE_S
            proof = PROOF_WHEN_CLOGGED if is_clogged else PROOF
            slow = (_slowness(timings, pace, streams, proof) for streams, pace in usual.items() if pace)
            lag = next(filter(None, slow), None) or _silence(replica, usual, now)
        if not (lag and lag.streams):
            lag = _stopped_streams(replica, now) or lag or _given_up(replica, usual, now)
        if lag := lag or _silence_over_batch(replica, replicas, now):
            yield replica, lag


def _is_full(replica: Replica) -> bool:
    return replica.slots_used >= (replica.limit or replica.capacity)  # One that drains has no limit left.


def _counts_tokens(replica: Replica) -> bool:
    """Says whether its engine tells its progress, by which the fleet finds a stall."""
    return replica.load is not None and replica.load.progress is not None


def _may_lag(replica: Replica, usual: dict[bool, _Pace | None], now: float) -> bool:
    """Says cheaply whether a replica may lag, so that most need no look at all their requests."""
    oldest = next(iter(replica.leases.values()), None)
    if oldest and now - max(oldest.granted_at, replica.health.progress_at) > GRACE_S:
        return True
    if not any(usual.values()):
        return False
    latest = chain(islice(reversed(replica.ended), 2), islice(reversed(replica.leases), 2))
    return any(
        (pace := usual[each.streams]) and each.took_s > TOLERATED * pace.mean_s
        for each in _timings_of(latest, replica, now)
    )


def _timings(replica: Replica, now: float) -> list[_Timing]:
    return sorted(_timings_of(chain(replica.ended, replica.leases), replica, now), reverse=True)


def _timings_of(leases: Iterable[Any], replica: Replica, now: float) -> Iterator[_Timing]:
    for lease in leases:
        release, granted_at = lease.release, lease.wait_ended_at
        if lease.prefill or (release and now - lease.ended_at > MAX_AGE_S):
            continue  # A decode leg's first token also waits for another replica.
        if lease.is_batch:
            continue  # Nobody waits for it, it may be far longer than the rest, and it may be stopped.
        streams, until = lease.acquire.streaming, lease.ended_at if release else now
        is_served = bool(release and release.outcome is Outcome.SERVED)
        if streams and lease.plan.decoding and not lease.first_token_s:
            continue  # It began before this broker did.
        if streams:
            took_s, is_answered = lease.first_token_s or until - granted_at, bool(lease.first_token_s)
        elif release:
            took_s, is_answered = until - granted_at, is_served
        else:  # A long answer is no fault while the replica shows other signs of life.
            took_s, is_answered = now - max(granted_at, replica.health.progress_at), False
        if is_answered or took_s > GRACE_S:
            tokens = release.output_tokens if is_served and not streams else 0
            is_open = not (release or is_answered)
            yield _Timing(
                granted_at, took_s, streams, is_answered, is_open, tokens, expected_prefill_s(lease)
            )


def _paces(peers: dict[Replica, list[_Timing]], streams: bool) -> dict[Replica, _Pace]:
    paces = {}
    for replica, timings in peers.items():
        alike = [each for each in timings if each.streams == streams]
        if answers := sum(each.is_answered for each in alike):
            took_s, tokens = sum(each.took_s for each in alike), sum(each.output_tokens for each in alike)
            paces[replica] = _Pace(took_s / answers, tokens / answers, answers)
    return paces


def _usual(paces: dict[Replica, _Pace], replica: Replica | None) -> _Pace | None:
    others = [pace for peer, pace in paces.items() if peer is not replica]
    return median_low(others) if sum(pace.answers for pace in others) >= ENOUGH_ANSWERS else None


def _slowness(timings: list[_Timing], usual: _Pace, streams: bool, proof: float) -> Lag | None:
    """Weighs a replica's requests of one kind, from the latest back."""
    evidence, weighed = 1.0, []
    for timing in timings:
        length = max(1.0, timing.output_tokens / usual.output_tokens) if usual.output_tokens else 1.0
        ratio = timing.took_s / (TOLERATED * max(usual.mean_s * length, timing.prefill_s, SHORTEST_S))
        if timing.streams == streams and (timing.is_answered or ratio > 1):
            evidence *= min(max(ratio, 1 / TOLERATED), proof / TOLERATED)  # One request is never proof.
            weighed.append(timing)
            if evidence >= proof or evidence < CLEARED_BELOW:
                break
    took_s = fmean(each.took_s for each in weighed) if evidence >= proof else 0.0
    if took_s <= max(SLOWER * usual.mean_s, usual.mean_s + NOTICEABLY_SLOWER_S):
        return None
    unanswered = [each.took_s for each in timings if each.streams == streams and each.is_open]
    if all(each.is_open for each in weighed):
        return Lag(len(unanswered), len(unanswered), fmean(unanswered), usual.mean_s, streams)
    unmet = [each for each in weighed if not each.is_answered]
    given_up = sum(not each.is_open for each in unmet)
    return Lag(len(weighed), len(unmet), took_s, usual.mean_s, streams, given_up=given_up)


def _given_up(replica: Replica, usual: dict[bool, _Pace | None], now: float) -> Lag | None:
    """Tells of a replica whose clients all leave before it answers, so that no one request waits long."""
    latest: Iterator[Any] = reversed(replica.ended)
    unmet = takewhile(lambda each: not (each.plan.decoding or each.release.outcome is Outcome.SERVED), latest)
    left = [
        each
        for each in unmet
        if ending(each)[0] in (Ending.CANCELLED, Ending.TIMED_OUT)
        and not (each.is_batch or each.prefill)
        and (each.acquire.streaming or each.wait_ended_at > replica.health.progress_at)
        and each.ended_at - each.wait_ended_at >= max(GIVEN_UP_AFTER_S, SLOWER * expected_prefill_s(each))
    ]
    if len(left) < GIVEN_UP_IN_A_ROW or now - left[0].ended_at > MAX_AGE_S:
        return None
    if any(left[-1].wait_ended_at < work.first_token_at <= now for work in replica.leases.values()):
        return None
    streams = all(each.acquire.streaming for each in left)
    times_s, pace = [each.ended_at - each.wait_ended_at for each in left], usual[streams]
    usual_s = pace.mean_s if pace else 0.0
    patience_s = SILENT_STREAM_S if streams or pace else SILENT_S
    if fmean(times_s) < SLOWER * usual_s or sum(times_s) < patience_s:
        return None
    return Lag(len(left), len(left), fmean(times_s), usual_s, streams, given_up=len(left))


def _stopped_streams(replica: Replica, now: float) -> Lag | None:
    """Tells of streams that began and then stopped. Their frontends know that no client holds them up."""
    # An engine that counts its tokens is watched for stalls, and may pause a stream for want of KV memory.
    patience_s = SILENT_S if _counts_tokens(replica) else SILENT_STREAM_S
    works = takewhile(lambda each: now - each.granted_at > patience_s, replica.leases.values())
    silences_s = [
        silent_s
        for each in works
        if now - each.silent_at < SILENCE_HOLDS_S
        and (silent_s := now - max(each.silent_since, each.first_token_at)) > patience_s
        and each.acquire.priority != BATCH_PRIORITY
    ]
    if not silences_s:
        return None
    return Lag(len(silences_s), len(silences_s), max(silences_s), 0.0, streams=True, stopped=True)


def _silence(replica: Replica, usual: dict[bool, _Pace | None], now: float) -> Lag | None:
    """Tells of a replica that has sent nothing for long, unless its engine tells whether it has stalled."""
    if _counts_tokens(replica):
        return None
    leases: list[Any] = list(replica.leases)
    leases = [each for each in leases if not each.is_batch]
    leases = [each for each in leases if not (each.prefill and each.prefill.state == "running")]
    # Only a frontend reports the bytes of a stream. One that has begun may be held up by its own client.
    streams = [each for each in leases if each.acquire.streaming and each.session.is_frontend]
    has_streams = len(streams) > 1 or any(not each.plan.decoding for each in streams)
    waiting = streams if has_streams else leases
    pace, is_urgent = usual[has_streams], has_streams or _is_full(replica)
    if not (waiting and (is_urgent or pace)):
        return None
    patience_s = max(
        SILENT_STREAM_S if has_streams else SILENT_S,
        pace.mean_s * (SLOWER if is_urgent else FAR_LONGER) if pace else 0.0,
        SLOWER * _longest_answer_s(replica.ended),
    )
    prefills_s = (
        SLOWER * expected_prefill_s(each) or replica.leases[each].prefill_step_s
        for each in waiting
        if not each.plan.decoding
    )
    silent_s = now - max(waiting[0].wait_ended_at, replica.health.progress_at)
    if silent_s <= patience_s + max(prefills_s, default=0.0):
        return None
    return Lag(len(leases), len(leases), silent_s, 0.0, has_streams)


def _silence_over_batch(replica: Replica, group: list[Replica], now: float) -> Lag | None:
    """Tells of a silent replica that has only batch work. That may be long, so the longest answers count."""
    works = replica.leases.values()
    if not works or _counts_tokens(replica):
        return None
    silent_s = now - max(next(iter(works)).granted_at, replica.health.progress_at)
    if silent_s <= SILENT_S or any(each.acquire.priority != BATCH_PRIORITY for each in works):
        return None
    longest_s = max(_longest_answer_s(each.ended) for each in (replica, *group[:MAX_PEERS]))
    is_overdue = 0 < FAR_LONGER * longest_s < silent_s
    return Lag(len(works), len(works), silent_s, 0.0, False) if is_overdue else None


def _longest_answer_s(ended: Iterable[Any]) -> float:
    """Gives the longest that a replica has lately been silent over a request that it then served."""
    served = (each for each in ended if each.release.outcome is Outcome.SERVED)
    return max((each.first_token_s or each.ended_at - each.wait_ended_at for each in served), default=0.0)
