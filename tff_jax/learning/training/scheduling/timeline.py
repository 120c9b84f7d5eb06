"""Simulates when clients finish, and so whose updates each round takes.

That never depends on what is learned, so a resumed run finds its place by simulating it again.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tff_jax._support import checks

Invited = Callable[[int], np.ndarray]  # From a round to the positions of the clients to invite.
Seconds = Callable[[np.ndarray], np.ndarray]  # From positions to the time that each client needs.

_MOST_BUSY_COHORTS = 100  # The search for a free client gives up after so many cohorts.
_MOST_LATE = 100_000  # A round is refused once it has given up on so many clients.


class RoundPlan(NamedTuple):
    """Who takes part in one round, and how long that takes.

    Attributes:
        clients: The positions of the clients whose updates it takes.
        seconds: Its simulated duration.
        sent: The number of clients that were sent the model.
        late: The number that missed the deadline.
        began: With a buffer, the round whose model each of `clients` started from.
        awaited: With a buffer, the rounds whose models other clients are still working from.
    """

    clients: np.ndarray
    seconds: float
    sent: int
    late: int
    began: list[int] | None = None
    awaited: frozenset[int] = frozenset()


def synchronous(invited: np.ndarray, seconds: Seconds, deadline: float) -> RoundPlan:
    """Plans a round in which all start together, and the server waits until the deadline."""
    needed = seconds(invited)
    in_time = invited[needed <= deadline]
    return RoundPlan(
        clients=in_time,
        seconds=float(min(needed.max(initial=0), deadline)),
        sent=len(invited),
        late=len(invited) - len(in_time),
    )


class _Job(NamedTuple):
    """A client at work. Jobs sort by their end, and then by the order in which they began."""

    end: float
    number: int
    client: int
    began: int  # The round whose model it got.
    is_late: bool  # It ends at the deadline, with no update.


class _Candidate(NamedTuple):
    client: int
    seconds: float


class Buffered:
    """Plans asynchronous rounds, each of which ends when `buffer_size` updates have arrived.

    It keeps `concurrency` clients at work, and takes them in the order in which they are invited.
    A client doesn't begin again until its update has been used. Of the events at one instant, the
    arrivals and the server's step come before the next clients begin.
    """

    def __init__(
        self,
        *,
        invited: Invited,
        seconds: Seconds,
        deadline: float,
        population: int,
        concurrency: int,
        buffer_size: int,
    ) -> None:
        self._invited = invited
        self._seconds = seconds
        self._deadline = deadline
        self._population = population
        self.concurrency = concurrency
        self._buffer_size = buffer_size
        self._restart()

    def plan(self, round: int) -> RoundPlan:
        """Simulates up to that round. For one that has passed, it begins again from the start."""
        if round < self._round:
            self._restart()
        while self._round < round:
            self._round += 1
            self._latest_plan = self._fill_buffer()
        return self._latest_plan

    def _restart(self) -> None:
        self._round = -1
        self._clock = 0.0
        self._cohort_numbers = itertools.count()
        self._job_numbers = itertools.count()
        self._candidates: Iterator[_Candidate] = iter(())  # The rest of the latest cohort.
        self._running: list[_Job] = []  # A heap.
        self._busy: set[int] = set()  # The clients that are at work, or wait in the buffer.

    def _fill_buffer(self) -> RoundPlan:
        """Runs the clock until the buffer is full, or nobody is at work."""
        start = self._clock
        sent = self._start_jobs()
        late = 0
        arrived: list[_Job] = []
        while self._running and len(arrived) < self._buffer_size:
            job = heapq.heappop(self._running)
            self._clock = job.end
            if job.is_late:
                late += 1
                self._busy.remove(job.client)
            else:
                arrived.append(job)
            if late > _MOST_LATE:
                raise checks.Unsuitable("Too few clients end in time. Raise the deadline.")
            is_instant_over = not self._running or self._running[0].end > self._clock
            if len(arrived) < self._buffer_size and is_instant_over:
                sent += self._start_jobs()
        arrived.sort(key=lambda job: job.client)
        clients = [job.client for job in arrived]
        self._busy.difference_update(clients)
        return RoundPlan(
            clients=np.array(clients, np.int64),
            seconds=self._clock - start,
            sent=sent,
            late=late,
            began=[job.began for job in arrived],
            awaited=frozenset(job.began for job in self._running if not job.is_late),
        )

    def _start_jobs(self) -> int:
        """Sends the model to free clients until enough are at work. Returns how many got it."""
        started = 0
        while len(self._running) < self.concurrency:
            candidate = self._next_free()
            if candidate is None:
                break
            job = _Job(
                end=self._clock + min(candidate.seconds, self._deadline),
                number=next(self._job_numbers),
                client=candidate.client,
                began=self._round,
                is_late=candidate.seconds > self._deadline,
            )
            heapq.heappush(self._running, job)
            self._busy.add(job.client)
            started += 1
        return started

    def _next_free(self) -> _Candidate | None:
        """Returns the next invited client that isn't busy, and passes over those that are."""
        if len(self._busy) >= self._population:
            return None
        for _ in range(_MOST_BUSY_COHORTS):
            for candidate in self._candidates:
                if candidate.client not in self._busy:
                    return candidate
            clients = self._invited(next(self._cohort_numbers))
            self._candidates = map(_Candidate, clients.tolist(), self._seconds(clients).tolist())
        return None
