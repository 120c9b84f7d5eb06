"""Who takes part in each round, and when: all together, or through a buffer.

Neither depends on what is learned, so a resumed run finds its place again by itself.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tff_jax._support import checks

Invite = Callable[[int], np.ndarray]  # From a round to the positions of the clients that it offers.
Time = Callable[[np.ndarray], np.ndarray]  # From positions to the seconds that each needs.

_SEARCH = 100  # Rounds' offers in a row that may have no free client.
_MOST_LATE = 100_000  # In one step.


class RoundPlan(NamedTuple):
    """One round."""

    clients: np.ndarray  # The positions of those whose updates it takes.
    seconds: float
    sent: int  # How many clients got the model,
    late: int  # and how many were given up.
    began: list[int] | None = None  # With a buffer, the round whose model each client got,
    awaited: frozenset[int] = frozenset()  # and those that other clients are still working from.


def together(invited: np.ndarray, time: Time, deadline: float) -> RoundPlan:
    seconds = time(invited)
    kept, longest = invited[seconds <= deadline], min(seconds.max(initial=0), deadline)
    return RoundPlan(kept, float(longest), len(invited), len(invited) - len(kept))


class _Job(NamedTuple):
    end: float
    number: int
    client: int
    began: int
    is_late: bool


class Buffered:
    """Keeps `concurrency` clients at work, in the order in which the rounds offer them.

    A client is not taken again until its update has been. Of the events at one instant, arrivals
    and the server's step come before the next clients begin.
    """

    def __init__(
        self,
        invite: Invite,
        time: Time,
        deadline: float,
        population: int,
        concurrency: int,
        size: int,
    ) -> None:
        self._invite, self._time, self._deadline = invite, time, deadline
        self._population, self._concurrency, self._size = population, concurrency, size
        self._restart()

    def _restart(self) -> None:
        self._blocks, self._numbers = itertools.count(), itertools.count()
        self._offers: Iterator[tuple[int, float]] = iter(())
        self._running: list[_Job] = []
        self._busy: set[int] = set()
        self._clock, self._round = 0.0, -1

    def turn(self, round: int) -> RoundPlan:
        if round < self._round:
            self._restart()
        while self._round < round:
            self._round += 1
            self._last = self._step()
        return self._last

    def _step(self) -> RoundPlan:
        start, sent, late, arrived = self._clock, self._dispatch(), 0, list[_Job]()
        while self._running and len(arrived) < self._size:
            job = heapq.heappop(self._running)
            self._clock, late = job.end, late + job.is_late
            if job.is_late:
                self._busy.remove(job.client)
            else:
                arrived.append(job)
            if late > _MOST_LATE:
                raise checks.Unsuitable("Too few clients end in time. Raise the deadline.")
            is_instant_over = not self._running or self._running[0].end > self._clock
            if len(arrived) < self._size and is_instant_over:
                sent += self._dispatch()
        arrived.sort(key=lambda job: job.client)
        clients, began = [job.client for job in arrived], [job.began for job in arrived]
        self._busy.difference_update(clients)
        awaited = frozenset(job.began for job in self._running if not job.is_late)
        return RoundPlan(
            np.array(clients, np.int64), self._clock - start, sent, late, began, awaited
        )

    def _dispatch(self) -> int:
        before = len(self._running)
        while len(self._running) < self._concurrency and (offer := self._free()):
            client, seconds = offer
            end, is_late = self._clock + min(seconds, self._deadline), seconds > self._deadline
            job = _Job(end, next(self._numbers), client, self._round, is_late)
            heapq.heappush(self._running, job)
            self._busy.add(client)
        return len(self._running) - before

    def _free(self) -> tuple[int, float] | None:
        for _ in range(_SEARCH if len(self._busy) < self._population else 0):
            if offer := next((each for each in self._offers if each[0] not in self._busy), None):
                return offer
            clients = self._invite(next(self._blocks))
            self._offers = zip(clients.tolist(), self._time(clients).tolist())
        return None
