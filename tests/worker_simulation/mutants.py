"""Shortcuts that look harmless and break a promise. Each names the rule that must catch it."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from capq.admission import caches, edits, models, routing, ticket
from capq.admission.bodies import RequestBody
from capq.admission.ticket import Ticket
from capq.apis import rewriting
from capq.apis.gate import Gate
from capq.apis.neutral import End
from capq.apis.openai import OpenAI
from capq.apis.translation import portable, responses
from capq.apis.translation.translation import Writer
from capq.apis.translation.translator import Translator
from capq.broker.core import Broker
from capq.broker.core.fleet.allowance import Allowance
from capq.broker.core.queue.overflow import Overflow
from capq.broker.core.tenants.accounts import Account
from capq.frontend import exchange, retry
from capq.frontend.exchange import Exchange
from capq.frontend.legs import bill, render, series
from capq.frontend.legs.begun import Begun
from capq.frontend.legs.handover import Handover
from capq.frontend.legs.leg import Leg
from capq.frontend.legs.series import Series
from capq.frontend.legs.versions import Versions
from capq.frontend.resuming import fields, proof, resumer
from capq.frontend.resuming.plan import Way
from capq.frontend.resuming.proof import Witness
from capq.frontend.resuming.resumer import Resumer
from capq.frontend.resuming.splice import Splice
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream import providers
from capq.limits.budgets import Budget
from capq.protocol.enums import Outcome
from capq.protocol.messages import NO_REMARKS, NO_USAGE
from capq.session.driver import SessionDriver
from capq.session.routes import RouteTable
from tests.worker_simulation.scenario import DRAINS, FALLBACKS, MODELS, OUTAGES, STORES, THOUGHTS
from tests.worker_simulation.targets import BATCH, BATCH_OVERFLOW, CANARIES, OVERFLOW, PROVIDERS, TRANSLATION


class Mutant(NamedTuple):
    rule: str  # It may break others first.
    planted: Callable  # Gives a context in which it is patched in.
    theme: str | None  # Of the seeds that catch it soonest.


MUTANTS = {}


def mutant(rule, owner, name, theme=None):
    """The decorated function stands in for a function or a method, and gets the real one first."""

    def register(stand_in):
        real = getattr(owner, name)

        def patched(*arguments, **options):
            return stand_in(real, *arguments, **options)

        MUTANTS[stand_in.__name__] = Mutant(rule, lambda: patch.object(owner, name, patched), theme)

    return register


# Batch work.


@mutant("charged wrongly", Series, "_release", BATCH)
def paying_for_a_preempted_run(release, self, outcome):
    if self.ticket.lease.is_preempted:
        self._remarks = NO_REMARKS
    release(self, outcome)


@mutant("paid for a wait", Ticket, "_worth_leaving_for", BATCH_OVERFLOW)
def overflowing_to_a_provider(worth_leaving_for, self):
    return self._later


# Resuming.


@mutant("wrong answer", proof, "_says")
def trusting_the_template(says, added, reasoning, text):
    return text in added


@mutant("wrong answer", fields, "check_lasting")
def continuing_with_any_field(check, chat, own_fields):
    pass


@mutant("wrong answer", resumer, "seams")
def continuing_from_the_last_character(seams, text, stop_strings, *, is_greedy):
    return [len(text)]


@mutant("wrong answer", fields, "with_less_to_write")
def a_limit_that_starts_again(with_less, chat, tokens, default_limit):
    return chat


@mutant("wrong answer", Resumer, "__init__", MODELS)
def trusting_events_to_name_their_model(start, self, *arguments):
    start(self, *arguments)
    self._models = set()


@mutant("wrong answer", Splice, "_skip")
def skipping_without_comparing(skip, self, event):
    old = self._expected[0]
    if isinstance(getattr(old, "text", None), str) and isinstance(event.text, str):
        wanted = old.text[self._matched : self._matched + len(event.text)]
        event = replace(event, text=wanted + event.text[len(wanted) :])
    return skip(self, event)


@mutant("wrong answer", Splice, "_differ", THOUGHTS)
def beginning_again_in_mid_thought(differ, self):
    del self._skipped[:-1]
    differ(self)


@mutant("wrong answer", OpenAI, "has_content")
def taking_an_abort_for_a_finish(has_content, dialect, event, answer):
    status, result = answer.error_status, has_content(dialect, event, answer)
    answer.error_status = status
    return result


@mutant("wrong usage", Splice, "finish")
def counting_the_old_text_as_prompt(finish, self, of_leg):
    self.plan = replace(self.plan, kept_tokens=0)
    return finish(self, of_leg)


@mutant("wrong ending", responses.ResponsesWriter, "end")
def completing_a_response_at_its_limit(end, writer, ending, usage):
    return end(writer, replace(ending, reason="stop"), usage)


@mutant("malformed", responses, "next_number")
def numbering_events_anew(next_number, last_event):
    return 0


@mutant("malformed", Writer, "close")
def leaving_blocks_open(close, writer):
    close(writer)
    return b""


@mutant("not stored", Witness, "stores", STORES)
async def assuming_that_nothing_is_stored(stores, witness, route, request):
    return False


@mutant("cut short", Gate, "error_frame")
def hanging_up_without_an_error(error_frame, gate, error, dialect):
    return b""


@mutant("gave up", Resumer, "obstacle")
def never_resuming(obstacle, self):
    return obstacle(self) or "it might go wrong"


@mutant("gave up", fields, "is_deterministic")
def replaying_only_greedy_requests(is_deterministic, request):
    return fields.is_greedy(request)


@mutant("gave up", Begun, "rehearse", DRAINS)
async def moving_without_a_rehearsal(rehearse, begun, admission, replicas, record):
    return True


@mutant("edited body", render, "add_progress")
async def losing_the_query(add_progress, outgoing, resumer, replica):
    plan = await add_progress(outgoing, resumer, replica)
    if plan.way is Way.CONTINUE:
        outgoing.head = outgoing.head.with_target(outgoing.head.path)
    return plan


# The request path.


@mutant("edited body", edits, "body_edit")
def editing_only_the_first_leg(body_edit, routes, request, target, info):
    was_edited, request.was_edited = hasattr(request, "was_edited"), True
    return None if was_edited else body_edit(routes, request, target, info)


@mutant("begun on fallback", Begun, "__init__", FALLBACKS)
def taking_the_fallback_for_the_same_model(start, begun, ticket, *arguments):
    start(begun, ticket, *arguments)
    later = ticket._later
    begun.resumer._models, ticket._later = set(), later


@mutant("gave up", routing, "_http_targets")
def having_one_target(http_targets, routes, request):
    targets = http_targets(routes, request)[:1]
    routes.chosen.clear()
    return targets


@mutant("gave up", RouteTable, "may_use")
def choosing_a_pool_before_asking_whose_it_is(may_use, routes, tenant, pool):
    return True


@mutant("shared cache", caches, "_would_share")
def using_any_route_of_a_shared_replica(would_share, info, request):
    return False


@mutant("over rate", ticket, "acquire_for", OUTAGES)
def a_fallback_that_is_free(acquire_for, routes, request, target):
    acquire = acquire_for(routes, request, target)
    return replace(acquire, tenant="") if target.is_fallback else acquire


@mutant("charged wrongly", SessionDriver, "release")
def paying_for_each_leg(
    release, driver, lease, outcome=Outcome.UNSPECIFIED, usage=NO_USAGE, remarks=NO_REMARKS
):
    release(driver, lease, outcome, usage, remarks._replace(continues=False))


@mutant("charged wrongly", SessionDriver, "report_usage")
def not_paying_for_a_stream_that_found_no_replica(report_usage, driver, acquire, usage):
    pass


@mutant("charged wrongly", Leg, "was_taken")
def paying_for_whatever_was_sent(was_taken, leg):
    return leg.has_sent


@mutant("charged wrongly", bill, "unseen_tokens")
def paying_only_for_output_that_was_seen(unseen_tokens, *_):
    return 0


@mutant("rate differs", Account, "pay")
def leaving_reports_out_of_the_rate(pay, account, report, now):
    pass


@mutant("over budget", Budget, "has_room", OVERFLOW)
def granting_on_what_is_spent_alone(_, budget, at):
    return budget.spent(at) < budget.limit


@mutant("log differs", Record, "paid")
def logging_only_what_was_served(paid, record, acquire, outcome, usage):
    if outcome is Outcome.SERVED:
        paid(record, acquire, outcome, usage)


@mutant("over capacity", Series, "leg_first_token")
def freeing_the_slot_at_the_first_token(first_token, self):
    first_token(self)
    self._shared.admission.driver.release(self.ticket.lease, Outcome.SERVED)


@mutant("late", exchange, "_deadline_s")
def ignoring_deadlines(deadline_s, milliseconds):
    return math.inf


@mutant("wrong patience", series, "sdk_timeout_s")
def ignoring_the_timeouts_of_sdks(sdk_timeout_s, head):
    return math.inf


@mutant("outlives client", Exchange, "client_gone")
def finishing_for_a_client_that_left(client_gone, self):
    if not (self._series and self._series.leg):
        client_gone(self)


@mutant("left over", RequestBody, "close")
def keeping_a_body_that_was_sent(close, body):
    if not body.is_spare:
        close(body)


@mutant("wrong prompt", Handover, "run")
async def prefilling_the_request_as_it_came(run, handover, lease, outgoing, patience):
    request = handover._ticket.request
    if outgoing.route == request.endpoint.route and not (
        request.tenant.name or request.summary.unsafe_fields
    ):
        outgoing = render.for_prefill(request, outgoing, [])  # The decode replica's must stay as it is.
        outgoing.data = request.body.peek().replace(b"nickname", b"toy")
    return await run(handover, lease, outgoing, patience)


# Targets, providers and translation.


@mutant("left the fleet", Broker, "configure_tenants", PROVIDERS)
def counting_providers_among_all_pools(configure, broker, tenants, now):
    pools = tuple(broker.views.pool_settings())
    tenants = {name: each.model_copy(update={"pools": each.pools or pools}) for name, each in tenants.items()}
    configure(broker, tenants, now)


@mutant("forbidden model", models, "check_allowed", PROVIDERS)
def letting_a_tenant_ask_for_any_model(check_allowed, request):
    pass


@mutant("leaked key", providers, "request_headers", PROVIDERS)
def passing_a_clients_headers_to_a_provider(request_headers, headers):
    return headers


@mutant("leaked key", series, "failure_of_provider", PROVIDERS)
def passing_on_what_a_provider_says_of_the_account(failure_of_provider, limits):
    return None


@mutant("engine's field", rewriting, "_for_provider", PROVIDERS)
def taking_a_provider_for_an_engine(for_provider, request, own_fields):
    return request, []


@mutant("during a pause", Allowance, "opens_at", PROVIDERS)
def pausing_only_the_request_that_was_refused(opens_at, allowance, acquire):
    return -math.inf


@mutant("wrong pool", Ticket, "_ask_at", OVERFLOW)
def naming_the_first_pool(ask_at, self, target, *arguments):
    target.labels = self.target.labels
    ask_at(self, target, *arguments)


@mutant("waits too long", Overflow, "overdue", OVERFLOW)
def trusting_the_expected_wait(overdue, overflow, now):
    return []


@mutant("wrong canary", models, "_arrival", CANARIES)
def drawing_for_each_request(arrival, target, lot):
    return arrival(target, random.randbytes(8))


@mutant("gave up", retry, "_may_go_on", CANARIES)
def going_on_only_as_to_another_replica(may_go_on, failure, situation, pool):
    return False


@mutant("gave up", Versions, "learn", TRANSLATION)
def translating_only_for_known_engines(learn, *arguments):
    return False


@mutant("edited body", portable, "_plain_messages", TRANSLATION)
def losing_the_system_prompt(plain_messages, messages):
    return plain_messages([each for each in messages if each["role"] != "system"])


@mutant("wrong ending", Translator, "end", TRANSLATION)
def ending_every_translation_alike(end, translator):
    translator._end = translator._end and End("stop")
    return end(translator)
