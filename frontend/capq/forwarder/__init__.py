"""`capq forwarder`: the API of Scale's llm-engine forwarder, on capq's own broker and frontend.

    loading.py, settings.py   llm-engine's file and flags, checked
    pools.py                  the capq configuration that they stand for
    application.py            what each path does
    wrapping.py               one request: open the envelope, run an exchange, wrap the answer
    envelopes.py, errors.py   llm-engine's formats
    hooks.py, callbacks.py    what follows an answer, and where it may go

The limit is the broker's: the service is a replica whose capacity is `max_concurrency`, with no queue.
"""
