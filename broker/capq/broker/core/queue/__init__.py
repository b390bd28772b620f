"""Who is offered a slot next.

queue.py      a pool's waiters, in the lanes of lanes.py
round.py      one pass over them, in the order in which they are to be served
fairness.py   whose turn it is among tenants
line.py       which conversation is next to get a place in the caches
overload.py   when the newest waiter should go first
overflow.py   which waiters should go on to another pool
parking.py    held waiters that a pass need not look at; reserved.py has those that wait for their budgets
"""
