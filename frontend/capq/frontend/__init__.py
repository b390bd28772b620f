"""The HTTP frontend. A request passes through:

    http1.py, http2.py   turn a client's bytes into a Request and its body
    exchange.py          the life of the request: read, route, acquire, finish
    routing.py           which pool it is for, and what to tell the broker
    attempt.py           one try on one replica: connect, send, relay
    upstream*.py         connections to replicas, which origins.py pools
    answers.py           reads along: first token, usage, and whether a stream really ended
    records.py           follows it for the access log and the trace, if they are on

All of it runs in callbacks, with no task for a request: in prototypes a task, a cancel scope and a
timer for each request cost more than everything else together. Timers are deadlines that one sweep checks.
"""
