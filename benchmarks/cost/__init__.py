"""What a router costs in front of replicas that answer at once. Run them on an idle machine.

overhead.py      CPU, latency and memory beside the peers, with wrk
features.py      HTTP/2 beside the peers, and the cost of TLS, tenants, traces and the access log, with h2load
instructions.py  the instructions for a request and for an event, under valgrind
scale.py         one worker with 10,000 streams, and with very large bodies
"""
