"""Filters stand between an exchange and its client connection, and change what the client is sent.

A request gets only those that it needs. From the client inwards:

cors.py        adds a browser's permissions to capq's own answers
keep_alive.py  sends a stream's head and comments while it waits
held.py        holds an answer back for a moment
usage.py       leaves out the usage that only capq asked for
gate.py        passes only whole events, and withholds a failure while the stream may yet be resumed
"""
