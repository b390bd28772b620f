"""A frontend with a --run-dir, and its successors."""

from testbed.broker import Broker
from testbed.lab import QUICK_SESSIONS, Frontend, Stack

CAPACITY = 6


class Node:
    """`role` is `serve`, or `frontend` beside a `capq broker`. Ports stay the same over upgrades."""

    def __init__(self, lab, run_dir, role, workers, settings):
        self.lab = lab
        self.run_dir = run_dir
        self._role = role
        self._settings = QUICK_SESSIONS | {"frontend.workers": workers} | settings
        self._port, self._broker_port = lab.port(), lab.port()

    async def start(self, replicas, env=None):
        """`env` is for the first frontend alone."""
        fleet, lab = await self.lab.replicas(replicas), self.lab
        lab.configure(pools={"main": {"replicas": fleet, "capacity": CAPACITY}})
        process = self.spawn(env=env)
        if self._role == "serve":
            broker = Broker(process, await process.announced("Broker"))
        else:
            broker = await lab.broker("--config", lab.config_file, port=self._broker_port)
        self.stack = Stack(lab, broker, [Frontend(process, await process.announced("Frontend"))], fleet)
        await lab.until_ready(self.stack)
        await broker.until(sessions=self._settings["frontend.workers"])

    @property
    def process(self):
        return self.stack.frontend.process

    def spawn(self, *arguments, settings=None, env=None):
        if self._role == "serve":
            own = [
                "--config",
                self.lab.config_file,
                "--broker-port",
                self._broker_port.number,
                "--admin-port",
                0,
            ]
        else:
            own = ["--set", f"frontend.broker={self._broker_port.address}"]
        common = ["--port", self._port.number, "--run-dir", self.run_dir]
        return self.lab.spawn(
            self._role, *own, *common, *arguments, settings=self._settings | (settings or {}), env=env
        )

    async def upgrade(self, settings=None):
        """Returns the predecessor, once it has begun to finish its requests."""
        predecessor = self.process
        self.stack.frontend.process = self.spawn("--take-over", settings=settings)
        await self.process.announced("Frontend")
        await predecessor.until_logged("A successor has taken over")
        return predecessor

    def command(self, *arguments):
        return self.lab.spawn("node", *arguments, "--run-dir", self.run_dir)
