"""The cache-aware rule.

choose.py      takes the cheapest engine, unless the request should wait
costs.py       what each engine would cost a request; evictions.py has what it would push out there
holding.py     when a request waits for a busy engine
residence.py   when a conversation waits for a place, since the caches cannot hold them all
patience.py    how long its client will wait for that
"""
