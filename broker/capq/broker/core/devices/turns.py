"""Gives each device to the model that is wanted most, when swaps.py says that it pays.

The choice is made anew at each pass, until a holder's last request has ended. So a want takes another device
if that comes free sooner, and a holder goes on if those who waited have left.
"""

from __future__ import annotations

import math

from capq.broker.core.devices.device import Device, Resident
from capq.broker.core.devices.loaders import Loader
from capq.broker.core.devices.sleepers import Action, Member, SharedDevice, SleepState
from capq.broker.core.devices.swaps import Swap, in_order, plan_swap
from capq.broker.core.devices.wants import Want, stranded_on, wants_in
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.states import FleetChanges, States
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.waiting import WaitingLeases
from capq.net.addresses import replica_key


class DeviceTurns:
    """Keeps the devices, tells them what happens to their replicas, and says who is next on each."""

    def __init__(self, states: States, waiting: WaitingLeases) -> None:
        self.shared: dict[str, SharedDevice] = {}
        self.members: dict[Replica, Member] = {}
        self.actions: list[Action] = []  # For the shell to take.
        self.is_due = False  # Something has happened that should not wait for the next tick.
        self._states = states
        self._waiting = waiting
        self._loaders: dict[Replica, Loader] = {}
        # By key. Their devices keep them until they are out of the way.
        self._removed: dict[str, Member] = {}
        self._unsettled: dict[Device, None] = {}
        self._stranded: dict[Member, None] = {}
        self._expected: list[Replica] = []  # Their `turn_at` is set.

    @property
    def has_any(self) -> bool:
        return bool(self.shared or self._loaders)

    # What happens to replicas.

    def fleet_changed(self, changes: FleetChanges) -> None:
        for replica in (*changes.replicas, *changes.described):
            self._follow(replica)
        for replica in changes.restarted:
            if member := self.members.get(replica):
                member.forget()
                self._touch(member)

    def load_read(self, replica: Replica, now: float) -> None:
        if (member := self.members.get(replica)) and replica.load and replica.load.is_asleep is not None:
            member.told_load(now, is_asleep=replica.load.is_asleep)
            if member.state is SleepState.UNKNOWN:
                self._touch(member)

    def acted(self, action: Action, found: SleepState, cause: str, took_s: float, now: float) -> None:
        device = action.member.device
        assert isinstance(device, SharedDevice)
        device.acted(action, found, cause, took_s, now)
        self._touch(action.member)

    def stand_by(self) -> None:
        """Forgets who sleeps, since another broker may change that."""
        for device in self.shared.values():
            device.forget()
            device.tell_replicas()
            self._unsettled[device] = None

    def _follow(self, replica: Replica) -> None:
        if not (replica.facts.runs_models_apart and replica.pools):
            self._loaders.pop(replica, None)
        elif replica not in self._loaders:
            self._loaders[replica] = Loader(replica, self._states)
        if (member := self.members.get(replica)) and member.device is not self.shared.get(replica.device):
            self._drop(self.members.pop(replica))
        if self._removed and replica.pools and (earlier := self._removed.pop(replica_key(replica.url), None)):
            self._drop(earlier)  # It is back, and may have another device or none.
        if replica.device and replica.pools and replica not in self.members:
            self._join(replica)
        if member := self.members.get(replica):
            self._touch(member)
            if not (replica.pools or replica.leases):
                self._removed = {key: each for key, each in self._removed.items() if not each.is_dropped}
                self._removed[replica_key(replica.url)] = self.members.pop(replica)

    def _join(self, replica: Replica) -> None:
        if not (device := self.shared.get(replica.device)):
            device = self.shared[replica.device] = SharedDevice(replica.device, self._states, self.actions)
        member = self.members[replica] = Member(device, replica)
        device.members.append(member)

    def _drop(self, member: Member) -> None:
        assert isinstance(member.device, SharedDevice)
        member.device.drop(member)
        self._touch(member)

    def _touch(self, member: Member) -> None:
        assert isinstance(member.device, SharedDevice)
        member.device.tell_replicas()
        self._unsettled[member.device], self.is_due = None, True
        if member.replica.leases:
            self._stranded[member] = None

    # What happens to requests.

    def started(self, lease: LeaseRecord, replica: Replica, now: float) -> None:
        if member := self.members.get(replica):
            member.granted(lease, now)
            if replica.may_be_asleep:
                self._touch(member)
        if loader := self._loaders.get(replica):
            resident = loader.resident(lease.listed_model())
            resident.granted(lease, now)
            self.is_due |= resident is loader.next
            loader.granted(resident, now)

    def answered(self, lease: LeaseRecord, replica: Replica, now: float, *, is_first_token: bool) -> None:
        """Notes a request's first token, or its end."""
        if loader := self._loaders.get(replica):
            resident = loader.resident(lease.listed_model())
            loader.answered(resident, now, is_first_token=is_first_token)
            resident.ended(now)
        if (member := self.members.get(replica)) and not replica.leases:
            member.ended(now)
            self.is_due |= replica.is_resting

    # Who is next.

    def plan(self, now: float) -> list[Resident]:
        """Chooses who is next on each device, and takes the devices' next steps.

        It returns the holders that are making way for requests of a higher class than `batch`.
        """
        self.is_due = False
        while self._expected:
            self._expected.pop().turn_at = math.inf
        wants = self._wants(now)
        backlogs = {each: want for want in sorted(wants, key=_priority) for each in want.in_place}
        draining = {each.next for each in self._unsettled if each.next and not each.is_swapping}
        for resident in draining:
            resident.device.next = None
        kept: set[Device] = set()
        for want in in_order(wants, now):
            self._serve(want, backlogs, draining, kept, now)
        for device in list(self._unsettled):
            if not device.step(now):
                del self._unsettled[device]
            if isinstance(device, SharedDevice) and not any(each.replica.pools for each in device.members):
                self._remove(device)
        coming = [e for want in wants if not want.is_batch for e in want.sleepers if e.device.next is e]
        return [holder for each in coming if (holder := each.device.holder()) and holder.replica.preemptible]

    def _remove(self, device: SharedDevice) -> None:
        if self.shared.get(device.name) is device and not any(e.replica.leases for e in device.members):
            for member in device.members.copy():
                device.drop(member)
            del self.shared[device.name]
            self._unsettled.pop(device, None)

    def _wants(self, now: float) -> list[Want]:
        queues = [each for each in self._waiting.all_queues() if each.pool.has_devices or each.pool.has_rooms]
        wants = [want for queue in queues for want in wants_in(queue, now)]
        self._stranded = {
            each: None
            for each in self._stranded
            if each.replica.leases and each.state is not SleepState.AWAKE and not each.is_dropped
        }
        wants += [stranded_on(each.replica) for each in self._stranded if each.replica.limit]
        for want in wants:
            for replica in want.replicas:
                self._sort_into(want, replica)
        return wants

    def _sort_into(self, want: Want, replica: Replica) -> None:
        """Finds whether a replica serves a want. One that loads models on demand may share a device too."""
        member, loader = self.members.get(replica), self._loaders.get(replica)
        for resident in (member, loader.resident(want.model) if loader and want.model else None):
            if resident:
                (want.in_place if resident.device.has(resident) else want.sleepers).append(resident)
                if not resident.device.serves(resident):
                    return
        want.serving.append(replica)

    def _serve(
        self,
        want: Want,
        backlogs: dict[Resident, Want],
        draining: set[Resident],
        kept: set[Device],
        now: float,
    ) -> None:
        """Gives a want the devices that are due to it, the least harmful first."""
        while True:
            coming, swaps = [each for each in want.sleepers if each.device.next is each], []
            for resident in want.sleepers:
                device, holder = resident.device, resident.device.holder()
                if not (device.next or device in kept or now < resident.rests_until):
                    backlog = backlogs.get(holder) if holder else None
                    swap = plan_swap(want, resident, coming, backlog, now, has_begun=resident in draining)
                    swaps += [swap] if swap else []
            best = min(swaps, key=_harm, default=None)
            if not best or best.starts_at > now:
                break
            best.resident.device.next, self._unsettled[best.resident.device] = best.resident, None
        if best and best.is_overdue:
            kept.add(best.resident.device)
        if not want.serving:
            for resident in coming or ([best.resident] if best else want.sleepers):
                self._expect(
                    resident.replica, best.ready_at if best and not coming else _ready_at(resident, now)
                )

    def _expect(self, replica: Replica, at: float) -> None:
        replica.turn_at = min(replica.turn_at, at)
        self._expected.append(replica)


def _priority(want: Want) -> int:
    return want.priority


def _harm(swap: Swap) -> tuple[float, int]:
    return swap.harm, swap.resident.device.others_in_place()


def _ready_at(resident: Resident, now: float) -> float:
    """Estimates when a resident will serve, on a device whose next turn is given."""
    device = resident.device
    following, holder = device.next or resident, device.holder()
    leaving_s = holder.drain_s(now) + holder.sleep.seconds if holder else 0.0
    ready_at = now + leaving_s + following.wake.seconds
    if device.is_swapping:
        ready_at = max(now, min(ready_at, device.began_at + following.swap_s))
    if following is resident:
        return ready_at
    return ready_at + max(following.swap_s, following.replica.run_s) + resident.swap_s
