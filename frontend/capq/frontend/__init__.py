"""The HTTP frontend. docs/ARCHITECTURE.md follows a request through it.

    downstream/   turns a client's bytes into a request, in HTTP/1.1 or HTTP/2
    exchange.py   the life of that request, as a state machine; `capq.admission` finds its targets
    legs/         send it to replicas, and relay the answer
    retry.py      decides whether a leg that failed is followed by another
    resuming/     lets a leg go on with a stream that an earlier one began
    filters/      change what the client is sent
    upstream/     connections to replicas
    telemetry/    metrics, the access log and traces
    worker.py     wires these together, runs their timers, and drains them

All of it runs in callbacks, since a task, a cancel scope and a timer for each request would cost more than
everything else together. Timers are deadlines that one sweep checks.
"""
