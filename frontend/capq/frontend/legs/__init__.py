"""The way of one request to its replicas.

series.py      starts a leg for each lease that is granted, and follows one that fails with another
leg.py         sends the request to one replica, and relays the answer
resuming.py    lets a leg go on with a stream that an earlier one began
situation.py   gathers the facts that decide whether another leg follows
handover.py    has another replica compute the prompt first, through prefill.py
background.py  keeps the token while work goes on after the answer
"""
