"""Runs capq's servers as processes. This is the only place that wires a broker and a frontend together.

serve.py           start-up and signals, for a broker_part.py, a frontend_part.py or both
servers.py         the parts that one process runs
reload.py          what SIGHUP does
preflight.py       what would stop a server from starting
listening.py       listening sockets
supervisor.py      several workers on one port, each a worker_main.py
run_dir.py         a server's private folder
state_folder.py    the folder of a server that is given none
take_over.py       how a successor gets the listening sockets
setup.py           the event loop, the log and the limits of each process
output.py          standard output and error that never block
banner.py          what start-up prints
affinity_proxy.py  the settings that UPSTREAMS implies
"""
