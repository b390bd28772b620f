"""Decides where a request goes, and whether it should wait for a better place. It changes no queue.

policy.py      `Placement`, which follows each request, and the table of rules
plan.py        what is kept for each request and each pool, and the decisions `Place` and `Hold`
plain.py       the rules that need no prompt: least loaded and round robin
cache_aware/   the rule that weighs each engine's cache against its load
spare.py       the rule for the class `batch`, which takes only what others leave
slow.py        passes over the replicas that decode slowly
fitting.py     narrows the choice to replicas that have room for the request, and its model loaded
pairs.py       chooses a decode replica, and says whether a prefill replica is worth using
zones.py       when the frontend's own zone is good enough
rank.py        one engine's cache, load and speed; index.py has them all
cache/         what engines are believed to have cached, and how far that has been right
estimates.py   what a pool has learned, with the statistics of ewma.py
returns.py     whether its conversations return, and how soon; seen_patience.py has how long its clients wait
outsiders.py   the conversations that wait in line for a place in the caches
fitted.py      the constants that were fitted
"""
