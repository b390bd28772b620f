"""Says whether a replica's answer has failed, whose fault that is, and if another might do better."""

from __future__ import annotations

from capq.apis.answer import ABORTED, OVERLOADED, Answer
from capq.apis.errors import NO_CREDIT, TOO_LONG, HttpError, replica_failed
from capq.apis.http import BUSY
from capq.engines.engine import Engine
from capq.frontend.filters.path import Reading
from capq.frontend.legs.render import Outgoing
from capq.frontend.retry import Failure
from capq.protocol.enums import Outcome
from capq.protocol.messages import ProviderLimits


class LegResult:
    """How a leg has ended."""

    def __init__(
        self,
        status: int,
        outcome: Outcome,
        error: HttpError | None = None,
        failure: Failure | None = None,
        error_code: str = "",
    ) -> None:
        self.status = status
        self.outcome = outcome
        self.error = error  # For the client, unless another leg follows.
        self.failure = failure  # Set if another leg might succeed.
        # For the records, if the replica has told the client of an error itself.
        self.error_code = error_code


def failed(failure: Failure, error: HttpError) -> LegResult:
    return LegResult(error.status, failure.outcome, error, failure)


def failure_in_opening(status: int, answer: Answer, outgoing: Outgoing, engine: Engine) -> Failure | None:
    """Judges an answer of which the client has nothing yet."""
    if (meant := _status_meant(status, answer, outgoing, engine)) < 400:
        return None
    if meant in BUSY:
        return Failure.REFUSED
    if not outgoing.is_inference:
        return None
    message = answer.error_message
    if engine.is_leaving(meant, message):
        return Failure.LEAVING
    if message.startswith(engine.crowding_errors):
        return Failure.CROWDED
    is_of_length = answer.error_code.startswith(TOO_LONG)
    if is_of_length or any(words in message for words in engine.length_errors):
        return Failure.TOO_LONG
    if meant == ABORTED != status or (meant >= 500 and message.startswith(engine.dying_errors)):
        return Failure.DIED
    if not _is_server_error(meant, outgoing):
        return None
    # Had the error come one read later, the stream would have been resumed.
    return (
        Failure.DIED
        if outgoing.reading is Reading.NOTED and answer.content_events and status < 300
        else Failure.ERRORED
    )


def error_of(failure: Failure, url: str, answer: Answer) -> HttpError:
    """Gives what the client is told if a failed opening is followed by nothing better."""
    if failure is Failure.TOO_LONG:  # Agents compact their conversation on the engine's own words.
        return HttpError(400, TOO_LONG, answer.error_message)
    if failure is Failure.NO_CREDIT:
        return HttpError(429, NO_CREDIT, f"the provider {url} has no credit left")
    return replica_failed(url, failure.cause)


def failure_of_provider(limits: ProviderLimits) -> Failure | None:
    if limits.has_no_credit or limits.refuses_key:
        return Failure.NO_CREDIT if limits.has_no_credit else Failure.WRONG_KEY
    return Failure.REFUSED if limits.retry_after_s else None


def error_of_provider(url: str, status: int, limits: ProviderLimits) -> HttpError | None:
    """Gives capq's own words for a provider's refusal, since its words name the company's account."""
    if limits.retry_after_s and status not in (503, 529):
        error = HttpError(429, "provider_limited", f"the provider {url} has asked for a pause")
        error.retry_after_s = limits.retry_after_s
        return error
    if status == 403 and not limits.has_no_credit:
        return HttpError(403, "provider_forbids", f"the provider {url} forbids this request or its model")
    return None


def is_turned_away(status: int, answer: Answer, outgoing: Outgoing, engine: Engine) -> bool:
    """Says whether an answer shows that the replica did not take the request."""
    if status < 300 and (answer.content_events or answer.usage.output_tokens):
        return False
    if (meant := _status_meant(status, answer, outgoing, engine)) < 400:
        return meant in (307, 308)  # The client will send it again.
    failure = failure_in_opening(status, answer, outgoing, engine)
    is_declined = failure in (Failure.REFUSED, Failure.LEAVING, Failure.TOO_LONG)
    return is_declined or not _is_server_error(meant, outgoing)


def result_of(status: int, answer: Answer, outgoing: Outgoing, engine: Engine) -> LegResult:
    """Judges an answer that has ended."""
    meant = _status_meant(status, answer, outgoing, engine)
    if meant < 400:
        return LegResult(meant, Outcome.SERVED)
    error_code = "" if meant == status else "error_in_answer"
    if answer.error_message.startswith(engine.crowding_errors):
        return LegResult(meant, Failure.CROWDED.outcome, failure=Failure.CROWDED, error_code=error_code)
    is_failed = _is_server_error(meant, outgoing)
    outcome = Outcome.REFUSED if meant in BUSY else Outcome.FAILED if is_failed else Outcome.UNSPECIFIED
    return LegResult(meant, outcome, error_code=error_code)


def _status_meant(status: int, answer: Answer, outgoing: Outgoing, engine: Engine) -> int:
    """Gives the status that fits an error, which may be inside a 200. Only inference is judged so."""
    if not outgoing.is_inference or (status < 300 and not answer.error_status):
        return status
    if not answer.content_events:  # SGLang gives all errors of its Responses API alike.
        if answer.error_message.startswith(engine.full_errors):
            return OVERLOADED
        if status < 300 and any(words in answer.error_message for words in engine.length_errors):
            return 400
    if status >= 300:
        return status
    # A replica that has given content has not refused, whatever it says later.
    return ABORTED if answer.error_status in BUSY and answer.content_events else answer.error_status


def _is_server_error(status: int, outgoing: Outgoing) -> bool:
    return status >= 500 and status != 501 and not outgoing.is_malformed
