"""Read-only copies of what is inside the core: of the fleet.py, of requests.py, and to explain.py one."""
