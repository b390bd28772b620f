"""What can go wrong. Each fault strikes now, and tells the world how long it may last."""

from tests.simulation.timeline import EXPIRY_S, TIMERS

MAX_S = 2 * EXPIRY_S


def a_while(world):
    """Near each timer's end is where the mistakes are."""
    most_s = world.random.choice((TIMERS.margin, EXPIRY_S, EXPIRY_S, MAX_S))
    return world.disturb_for(world.random.random() * most_s)


def some_ways(world, up, down):
    return world.random.choice(([up], [down], [up, down]))


def cut_link(world, worker):
    until = world.timeline.now + a_while(world)
    for direction in some_ways(world, worker.up, worker.down):
        world.timeline.note("cut", "from" if direction is worker.up else "to", worker, "until", until)
        direction.cut_until = max(direction.cut_until, until)


def slow_link(world, worker):
    world.timeline.note("the link of", worker, "is slow")
    for direction in some_ways(world, worker.up, worker.down):
        slow_for_s = a_while(world)
        direction.slow_until = world.timeline.now + slow_for_s
        direction.slow_by_s = world.random.random() * TIMERS.timeout
        world.disturb_for(slow_for_s + direction.slow_by_s)


def hold_up_stream(world, worker):
    """Only this connection: a new one gets past it."""
    if stream := worker.stream:
        world.timeline.note("stream", stream, "is held up")
        for pipe in some_ways(world, stream.up, stream.down):
            pipe.held_until = max(pipe.held_until, world.timeline.now + a_while(world))


def break_stream(world, worker):
    if worker.stream:
        worker.stream.reset(noticed_within_s=a_while(world))


def flap(world, worker):
    """Streams break in quick succession, so that old ones overlap new ones."""
    for _ in range(world.random.randint(2, 5)):
        world.timeline.after(
            world.disturb_for(world.random.random() * TIMERS.timeout), break_stream, world, worker
        )
    slow_link(world, worker)


def strand_stream(world, worker):
    """The worker gives up on a stream that is held up, and what was on it arrives after its successor."""

    def give_up():
        if worker.stream:
            worker.step(worker.stream_ended, worker.stream)

    direction = world.random.choice((worker.up, worker.down))
    held_s = world.disturb_for(world.random.uniform(TIMERS.beat, EXPIRY_S))
    direction.next_stream_held_until = world.timeline.now + held_s
    world.timeline.note("the next stream of", worker, "is held up")
    give_up()
    world.timeline.after(world.random.uniform(0.5, 1) * TIMERS.beat, give_up)


def stall_worker(world, worker):
    worker.stall(a_while(world))


def kill_worker(world, worker):
    worker.kill(silently=world.random.random() < 0.5)
    world.timeline.after(a_while(world), world.start_worker)


def replace_worker(world, worker):
    worker.step(worker.leave)
    world.start_worker()


def stall_broker(world, _):
    world.broker.stall(a_while(world))


def restart_broker(world, _):
    if (broker := world.broker).alive:
        broker.kill(silently=world.random.random() < 0.5)
        world.timeline.after(world.random.choice((0, a_while(world))), world.replace_broker, broker)


def restart_broker_unnoticed(world, worker):
    """One worker runs on under the old broker's timer, and the new broker does not hear of it."""
    world.timeline.note("cut from", worker)
    worker.up.cut_until = max(worker.up.cut_until, world.timeline.now + world.disturb_for(EXPIRY_S))
    if (broker := world.broker).alive:
        broker.kill(silently=False)
        world.replace_broker(broker)


def resize_replica(world, _):
    replica = world.any_replica()
    replica.capacity = world.random.randint(1 + replica.is_learned, 4)
    world.reload()


def remove_replica(world, _):
    replica = world.any_replica()

    def list_it(is_listed):
        replica.is_listed = is_listed
        world.reload()

    list_it(False)
    world.timeline.after(a_while(world), list_it, True)


def crash_replica(world, _):
    replica = world.any_replica()

    def switch(is_up):
        world.timeline.note(replica.url, "is up" if is_up else "is down")
        if replica.is_up != is_up and (engine := world.engines.get(replica.url)):
            engine.switch(is_up)
        replica.is_up = is_up

    switch(False)
    world.timeline.after(a_while(world), switch, True)


FAULTS = (
    *(cut_link, slow_link, hold_up_stream, break_stream, flap, strand_stream),
    *(stall_worker, kill_worker, replace_worker),
    *(stall_broker, restart_broker, restart_broker_unnoticed),
    *(resize_replica, remove_replica, crash_replica),
)
