"""OpenAI's files and batches, for fleets whose engines have no such API.

    client ──▶ api ──▶ store ◀── runner ──▶ run ──▶ feeder ──▶ attempt ──▶ Exchange ──▶ replica
                                             │
                                  helper: prepare, finalize

All state is in the store, and `layout.py` says where. Any worker that shares the store may answer for a
batch, and the one that holds its claim runs it. Each line is an ordinary exchange of its tenant, in the class
`batch`.

A line may run twice, if a worker dies before it has saved the result. It appears in the results once.
A worker imports only `service.py` and `survey.py` until there is a store to look at.
"""
