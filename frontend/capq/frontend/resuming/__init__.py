"""Lets a stream go on from another replica, so that its client sees one answer with a pause in it.

resumer.py  chooses the way for one stream, and knows why there is none
plan.py     the three ways
fields.py   what a request's fields allow
seams.py    where to cut the text that is continued
proof.py    has a replica show that a prompt continues the old one
splice.py   checks a new run against what the client has, and passes on the rest
"""
