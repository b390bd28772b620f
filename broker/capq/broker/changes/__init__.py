"""Keeps run-time changes for the next broker: in the election's store, or else in the run dir.

record.py    their stored format
stored.py    keeps the overlay and the record in step
storage.py   what that needs from the place of the record; folder.py is such a place, and election/ has two
"""
