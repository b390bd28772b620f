"""What stands between a replica's answer and its client.

path.py        the one place that chains the filters, and chooses how an answer is read
cors.py        adds a browser's permissions to capq's own answers
keep_alive.py  sends a stream's head and comments while it waits
translated.py  turns a chat's answer into the client's API
held.py        holds an answer back for a moment
"""
