"""Turns a request's head and body into targets and their leases, or into an error. It opens no socket.

request.py    a request as its client sent it
intake.py     takes it through the steps below, up to its targets
keys.py       which tenant it is from
issuers.py    the same for a JWT, with jwts.py to check it and issuer_keys.py to keep its issuer's keys
bodies.py     its body, while that is in memory
catalog.py    the lists of models, which need no replica
usage_reports.py  a tenant's usage, which needs none either
naming.py     its model, where that is not in the usual place
routing.py    where it may go
models.py     the names that the settings give targets, and the draw among those
paths.py      which paths a pool takes, and which of them need no slot
batch_routes.py  who serves files and batches
ticket.py     its lease at one target after another
turns.py      how long it waits at each
acquires.py   what the broker is told of it
slotless.py   how many requests may be open without a slot
edits.py      what a replica must get changed
caches.py     what keeps its tenant's cached prompts from other tenants
admission.py  what the requests of one worker share
"""
