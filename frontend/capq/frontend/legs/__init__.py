"""The way of one request to its replicas.

series.py      runs a request's legs in turn: acquire, render, run, decide
versions.py    rewrites a request for a server that could not take it as it is
render.py      writes what one leg sends
leg.py         sends that to one replica, and relays the answer
verdicts.py    says what an answer means for its replica and its request
handover.py    has another replica compute the prompt first, through prefill.py
begun.py       an answer of which the client has a part
situation.py   gathers the facts that decide whether another leg follows
bill.py        adds up what the tenant pays for a request's legs
background.py  keeps the slot while work goes on after the answer
"""
