"""Runs checks in their order, side by side where the machine has room."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

HOST_GIB_PER_PROCESS = 3
SHARE_OF_CARD = 0.8


@dataclass
class Room:
    processes: int
    memory_gib: float  # On the first card, which every check uses.

    @classmethod
    def of(cls, machine, jobs=None):
        # A job has a training thread and a writer thread.
        processes = jobs or min(machine.cores // 2, int(machine.host_gib / HOST_GIB_PER_PROCESS))
        return cls(max(1, processes), SHARE_OF_CARD * machine.gpus[0]["free_gib"])

    def holds(self, checks):
        return len(checks) == 1 or (
            not any(check.alone for check in checks)
            and sum(check.gpus for check in checks) <= self.processes
            and sum(check.memory_gib for check in checks) <= self.memory_gib
        )


def next_to_start(order, waiting, running, room):
    """A check may pass the first in line only while that waits for an earlier one anyway."""
    first = waiting[0]
    may_pass = any(order.index(check) < order.index(first) for check in running)
    return next(
        (check for check in (waiting if may_pass else [first]) if room.holds([*running, check])), None
    )


def run_all(checks, room, run):
    """Yields each check as it ends, with what `run` gave for it."""
    waiting, running = list(checks), {}
    with ThreadPoolExecutor(room.processes) as threads:
        while waiting or running:
            while waiting and (check := next_to_start(checks, waiting, list(running.values()), room)):
                waiting.remove(check)
                running[threads.submit(run, check)] = check
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
