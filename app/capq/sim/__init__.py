"""Stand-ins for a fleet: a simulator that runs the real broker in virtual time, and a mock replica.

Start at contest.py. It replays a workload, from trace.py or synthetic.py, through a router to a timing model
of each engine, and scores the result. hardware.py has the engines' costs, and floor.py the yardstick.
"""
