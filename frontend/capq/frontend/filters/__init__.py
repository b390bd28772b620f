"""Filters stand between an exchange and its client connection, and change what the client is sent.

A request gets only those that it needs. From the client inwards:

cors.py        adds a browser's permissions to capq's own answers
keep_alive.py  sends a stream's head and comments while it waits
held.py        holds an answer back for a moment
events.py      passes only whole events, and changes or withholds some
"""
