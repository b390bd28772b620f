"""capq for Ray Serve. It needs the extra `capq[ray]`; see docs/ray.md.

    router.py         the plug-in: asks for a slot, and falls back to Ray's own rule without a broker
    hints.py          what a request prefers: a model, a place, a cached prefix
    broker_session.py the session with the broker
    registration.py   keeps the broker's pool equal to the deployment
    granted.py        ties a slot to the one call that uses it
    applications.py   the controller's target groups as pools, for `capq ray follow`

Only the name below is public.
"""

from capq.ray.router import CapqRouter

__all__ = ["CapqRouter"]
