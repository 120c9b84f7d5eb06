"""Runs a sweep's small runs in lockstep, so that an accelerator computes their rounds together.

Each run has a thread, but only one thread runs at a time, and they take their turns in order. A run
hands its turn on only when it has a block of rounds to start. Once the others have too, all those
blocks start as one launch. So the user's code never runs beside itself.
"""

import collections
import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Generic, TypeVar

import jax

from tff_jax._language.running import contexts
from tff_jax.learning.training import loop
from tff_jax.learning.training.blocks import runner
from tff_jax_executor import api

_Outcome = TypeVar("_Outcome")

MOST_RUNS = 16  # In one launch.


def suits_this_context() -> bool:
    """Whether runs in the current context are to go in lockstep."""
    if not isinstance(contexts.current(), contexts.LocalContext):
        return False
    if not contexts.current_runtime().vectorizes_launches:
        return False
    # A `with` that changes one of JAX's settings, such as the precision, holds only on its thread.
    with futures.ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(lambda: jax.config.values).result() == jax.config.values


class _Run(Generic[_Outcome]):
    """A run on a thread of its own, which goes on only during `take_turn`.

    Attributes:
        launches: What it waits to have started. It is `None` once the run has ended.
        outcome: What the run returned or raised.
    """

    def __init__(self, work: Callable[[], _Outcome], must_stop: threading.Event) -> None:
        self.launches: Sequence[api.Launch] | None = ()
        self.outcome = futures.Future[_Outcome]()
        self._must_stop = must_stop
        self._error: Exception | None = None
        self._has_turn = False
        self._changed = threading.Condition()
        arguments = self._work, work, contexts.current()
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def take_turn(self, error: Exception | None = None) -> None:
        """Lets it go on to its next block. `error` is that of starting the last one, if any."""
        with self._changed:
            self._error = error
            self._has_turn = self.launches is not None
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._has_turn)

    def _work(self, work: Callable[[], _Outcome], context: contexts.LocalContext) -> None:
        runner.START.set(self._start)
        loop.AFTER_A_ROUND.set(self._stop_if_asked)
        try:
            self._await_turn()
            with context:  # A context is entered for one thread.
                self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)
        finally:
            self._end_turn(None)

    def _start(self, launches: Sequence[api.Launch]) -> None:
        if not all(api.together.can_join(launch, MOST_RUNS) for launch in launches):
            runner.start_all(launches)
            return
        self._end_turn(launches)
        self._await_turn()

    def _end_turn(self, launches: Sequence[api.Launch] | None) -> None:
        with self._changed:
            self.launches = launches
            self._has_turn = False
            self._changed.notify_all()

    def _await_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_turn)
        self._stop_if_asked()
        if self._error:
            raise self._error

    def _stop_if_asked(self) -> None:
        if self._must_stop.is_set():
            raise KeyboardInterrupt


def carry_out(jobs: Sequence[Callable[[], _Outcome]]) -> list[_Outcome]:
    """Does the jobs, each of which trains, and returns their outcomes in order.

    After an error or Ctrl-C, the runs that are under way save their last round and end.
    """
    must_stop = threading.Event()
    to_begin = collections.deque(jobs)
    outcomes = []
    under_way: list[_Run[_Outcome]] = []

    def give_turn(run: _Run[_Outcome], error: Exception | None = None) -> None:
        run.take_turn(error)
        if run.launches is None:
            under_way.remove(run)
            run.outcome.result()  # It raises the run's error.

    try:
        while to_begin or under_way:
            while to_begin and len(under_way) < MOST_RUNS:
                under_way.append(_Run(to_begin.popleft(), must_stop))
                outcomes.append(under_way[-1].outcome)
                give_turn(under_way[-1])
            error = _start_blocks(under_way)
            for run in list(under_way):
                give_turn(run, error)
    finally:
        must_stop.set()
        for run in under_way:
            while run.launches is not None:
                run.take_turn()
    return [outcome.result() for outcome in outcomes]


def _start_blocks(runs: Sequence[_Run[_Outcome]]) -> Exception | None:
    """Starts all the runs' rounds, and then their evaluations. Returns any error, for each run."""
    try:
        for launches in itertools.zip_longest(*(run.launches or () for run in runs)):
            api.together.start([launch for launch in launches if launch])
    except Exception as error:
        return error
    return None
