"""Turns a request's head and body into a granted lease or an error. It opens no socket.

ticket.py     one request's way through the steps below, and its leases
admission.py  what the tickets of one worker share
keys.py       which tenant it is from
bodies.py     its body, while that is in memory
routing.py    which pool it is for, and what to tell the broker
paths.py      which paths a pool takes, and which of them need no token
edits.py      what is changed in it before a replica gets it
catalog.py    the lists of models, which need no replica
"""
