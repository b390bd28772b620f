"""The cap on each replica, and the requests that wait for a slot."""
