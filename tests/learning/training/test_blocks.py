"""What blocks of rounds cost the device, and how they meet callbacks, errors and Ctrl-C."""

import collections
import contextlib
import signal
import types
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import tff_jax as tff
from helpers import assert_same, count_compiles, gpu_path
from learning_helpers import (
    CLIENTS,
    COHORTS,
    MODEL,
    SHARES_ALGORITHMS,
    SIZES,
    TYPE,
    algorithm,
    one_at_a_time,
    train,
    without_plots,
)
from tff_jax import aggregators, learning
from tff_jax.learning.runs.folder import logs
from tff_jax.learning.training import rounds
from tff_jax.learning.training.experiment import Experiment
from tff_jax_executor import api
from tff_jax_executor.runtime import Runtime
from tff_jax_executor.series import launches, packing
from tff_jax_executor.values import pools
from tff_jax_executor.values.types import tensor_type

pytestmark = SHARES_ALGORITHMS

TEST = CLIENTS[3]


@pytest.fixture(autouse=True)
def no_clock_or_plot(monkeypatch):
    """Blocks grow as they do on a fast machine, to 64 rounds."""
    monkeypatch.setattr(rounds, "_BLOCK_SECONDS", 1e6)
    with without_plots():
        yield


@pytest.fixture
def events(monkeypatch):
    """What the host does, in order."""
    seen = []

    def note(owner, name, event):
        original = getattr(owner, name)

        def noting(*args, **kwargs):
            seen.append(event(*args) if callable(event) else event)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)

    note(launches.Launch, "start", lambda launch: "rounds" if launch.written else "evaluations")
    note(packing, "unpack", "fetch")
    note(Runtime, "run", "plain call")
    note(jax, "block_until_ready", "wait")
    for name in "_row", "_rows", "_with_rows":
        note(pools, name, "pool")
    note(rounds.Rounds, "_prepare_block", "prepare")
    note(logs.Logs, "append", "log")
    return seen


@contextlib.contextmanager
def counting_transfers(capfd):
    """Counts the arrays that go to the device."""
    found = types.SimpleNamespace()
    capfd.readouterr()
    with jax.transfer_guard_host_to_device("log_explicit"):
        yield found
    found.count = capfd.readouterr().err.count("host-to-device transfer")


def buffered():
    return learning.fed_buff(MODEL, TYPE, 0.1, buffer=2)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: algorithm("scaffold"), buffered], ids=["state", "buffer"])
def test_on_a_gpu_a_block_has_one_launch_transfer_and_fetch_for_each_program(make, events, capfd):
    made = make()
    world = learning.World(speed=np.linspace(1, 3, len(SIZES)))

    def cost(count):
        events.clear()
        with gpu_path(), counting_transfers(capfd) as transfers:
            train(made, count, test=TEST, clients_per_round=4, world=world)
        return collections.Counter([e for e in events if e != "prepare"], transfer=transfers.count)

    cost(9)  # It puts the data on the device.
    short = cost(9 + 64)
    assert short["plain call"] == 1  # That is `initialize`.
    assert cost(9 + 3 * 64) - short == {"rounds": 2, "evaluations": 2, "transfer": 4, "fetch": 4}


def test_on_a_gpu_a_round_runs_while_the_next_is_prepared_and_the_last_is_logged(events, tmp_path):
    callbacks = [lambda *_: events.append("callback")]
    with gpu_path():
        train(algorithm("fed_avg"), 4, callbacks=callbacks, out=tmp_path)
    steady = [event for event in events if event in ("rounds", "fetch", "callback", "log")]
    assert steady[:9] == ["rounds", *["fetch", "callback", "rounds", "log"] * 2]
    assert events[events.index("fetch") - 1] == "prepare"
    assert not {"wait", "pool"} & set(events)


def test_a_launch_writes_to_its_pool_in_place():
    donated = []
    start = launches.Launch.start

    def spy(launch):
        before = jax.tree.leaves([pool.arrays for pool in launch.written])
        start(launch)
        donated.extend(x.is_deleted() for x in before if isinstance(x, jax.Array))

    with gpu_path(), mock.patch.object(launches.Launch, "start", spy):
        train(algorithm("fed_avg"), 10)
    assert donated and all(donated)


def test_a_sampler_may_choose_by_what_a_callback_has_seen():
    seen = []

    def sampler(round):
        assert len(seen) == round
        return COHORTS[round % 4]

    result = train(algorithm("fed_avg"), 7, sampler=sampler, callbacks=[lambda *_: seen.append(1)])
    assert len(result.metrics) == 7


def test_a_sampler_is_asked_once_for_each_round_and_for_none_past_the_last():
    asked = []
    train(algorithm("fed_avg"), 30, sampler=lambda round: asked.append(round) or [0, 1])
    assert asked == list(range(30))


@pytest.mark.parametrize(
    ("name", "last", "error"),
    [("fed_avg", [], "no cohort for round 5"), ("median", [range(5)], "capacity")],
)
def test_the_rounds_before_an_error_are_kept(name, last, error, tmp_path):
    cohorts = [*COHORTS, COHORTS[0], *last]
    with pytest.raises((IndexError, ValueError), match=error):
        train(algorithm(name), 20, sampler=cohorts.__getitem__, out=tmp_path)
    assert len(logs.read_csv(tmp_path / "metrics.csv")) == 5
    with mock.patch.object(rounds.Rounds, "take", side_effect=AssertionError):
        resumed = train(algorithm(name), 5, sampler=cohorts.__getitem__, out=tmp_path)
    assert_same(resumed, train(algorithm(name), 5, sampler=cohorts.__getitem__), 0, 0)


@pytest.fixture
def heeding_ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("heeding_ctrl_c")
@pytest.mark.parametrize("moment", ["launch", "log"])
def test_ctrl_c_saves_the_last_finished_round_with_its_clients_states(moment, tmp_path):
    owner, name, call = {"launch": (launches.Launch, "take", 3), "log": (logs.Logs, "append", 14)}[
        moment
    ]
    original = getattr(owner, name)
    calls = []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    options = {"clients_per_round": 3, "out": tmp_path}
    with mock.patch.object(owner, name, interrupted), pytest.raises(KeyboardInterrupt):
        train(algorithm("scaffold"), 200, **options)
    saved = 1 if moment == "launch" else 14  # The third block starts before the second is taken.
    with mock.patch.object(rounds.Rounds, "take", side_effect=AssertionError):
        assert len(train(algorithm("scaffold"), saved, **options).metrics) == saved
    whole = train(algorithm("scaffold"), 40, clients_per_round=3)
    assert_same(train(algorithm("scaffold"), 40, **options), whole, 0, 0)


def test_slow_rounds_get_blocks_of_one_so_that_ctrl_c_is_soon_heard(monkeypatch, events):
    monkeypatch.setattr(rounds, "_BLOCK_SECONDS", 0)
    train(algorithm("fed_avg"), 12)
    assert events.count("rounds") == 12


def test_a_run_diverges_in_the_same_round():
    wild = learning.fed_avg(MODEL, TYPE, "lr", rates={"lr": 0.1}).varied(lr=3.0)
    results = []
    for context in one_at_a_time(), contextlib.nullcontext():
        with context, pytest.warns(learning.DivergenceWarning):
            results.append(train(wild, 100, test=TEST))
    assert 1 < len(results[0].metrics) < 100
    assert_same(*results, 0, 0)


def test_a_last_evaluation_out_of_turn_compiles_nothing():
    train(algorithm("fed_avg"), 4, test=TEST, eval_every=2)
    with (
        count_compiles() as compiles,
        mock.patch.object(Runtime, "run", autospec=True, side_effect=Runtime.run) as plain,
    ):
        result = train(algorithm("fed_avg"), 5, test=TEST, eval_every=2)
    assert not compiles and plain.call_count == 1  # That is `initialize`.
    errors = TEST[0] @ result.weights - TEST[1]
    assert result.metrics[-1]["test_loss"] == pytest.approx(np.mean(errors**2) / 2, rel=1e-5)


def test_large_and_small_rounds_of_one_run_each_go_their_own_way(monkeypatch):
    monkeypatch.setattr(api.Series, "suits", lambda _, clients, steps: clients < 4)
    options = {"sampler": lambda round: COHORTS[round // 2 % 4], "test": TEST}
    with one_at_a_time():
        expected = train(algorithm("scaffold"), 20, **options)
    with mock.patch.object(
        Experiment, "train", autospec=True, side_effect=Experiment.train
    ) as alone:
        assert_same(train(algorithm("scaffold"), 20, **options), expected, 0, 0)
    assert alone.call_count == 6


@pytest.mark.parametrize("cause", ["no room", "out of memory"])
def test_blocks_that_do_not_fit_give_way_to_single_rounds(cause, events, monkeypatch):
    expected = train(algorithm("fed_avg"), 5, clients_per_round=3)
    if cause == "out of memory":
        error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        monkeypatch.setattr(packing, "unpack", mock.Mock(side_effect=error))
    events.clear()
    with gpu_path(memory=400 if cause == "no room" else 1 << 36):
        assert_same(train(algorithm("fed_avg"), 5, clients_per_round=3), expected)
    assert events.count("plain call") == 1 + 5


def test_a_model_that_reuses_few_weights_many_times_gets_every_core():
    def apply(w, x):
        hidden = jax.numpy.tile(x, (1, 20))
        hidden, _ = jax.lax.scan(lambda h, _: (jax.numpy.tanh(h @ w), None), hidden, length=3000)
        return hidden.sum(1)

    model = learning.from_jax(apply, np.eye(60), loss=optax.l2_loss)
    series = Runtime().series(learning.fed_avg(model, TYPE, 0.1).next.function)
    assert not series.suits(clients=4, elements=12)
    assert Runtime().series(algorithm("fed_avg").next.function).suits(clients=4, elements=12)


def test_a_context_that_keeps_results_on_the_device_gets_jaxs_arrays():
    kinds = []
    with tff.create_local_execution_context(keep_on_device=True):
        result = train(
            algorithm("fed_avg"),
            3,
            callbacks=[lambda state, _: kinds.extend(jax.tree.leaves(state))],
        )
    assert all(isinstance(leaf, jax.Array) for leaf in [*kinds, *jax.tree.leaves(result.state)])


def test_packing_keeps_every_bit():
    values = [
        np.array([[True, False, True]]),
        np.int8(-128),
        np.array([2**16 - 1], np.uint16),
        np.array([np.nan, -0.0, 1e-45], np.float32),
        np.array([1 / 3, np.inf], jax.numpy.bfloat16),
        np.zeros((0, 2), np.float32),
        np.array([[-(2**63), 2**53 + 1]], np.int64),
        np.float64(np.pi),
    ]
    types = [tensor_type(x.dtype, x.shape) for x in values]
    with jax.enable_x64(True):
        words = np.asarray(jax.jit(packing.pack)(values))
    assert len(words) == packing.word_count(types)
    for got, wanted in zip(packing.unpack(np.stack([words, words]), types), values):
        assert (got.dtype, got.shape[1:]) == (wanted.dtype, wanted.shape)
        assert got[1].tobytes() == wanted.tobytes()


def test_a_state_whose_fields_change_places_is_still_matched_by_name():
    def next(state, contributions):
        counted = tff.federated_map(
            tff.jax_computation(lambda x: collections.OrderedDict(b=x["b"] + 10, a=x["a"] + 1)),
            state,
        )
        return aggregators.mean()(None, *contributions[:2])._replace(state=counted)

    def init(*_):
        return collections.OrderedDict(a=np.int32(0), b=np.int32(0))

    made = learning.fed_avg(MODEL, TYPE, 0.1, aggregator=aggregators.Aggregator(next, init))
    assert dict(train(made, 3).state.aggregator) == {"a": 3, "b": 30}


def test_a_large_pool_is_made_on_the_device(monkeypatch):
    expected = train(algorithm("scaffold"), 4)
    monkeypatch.setattr(pools, "_MOST_SENT_BYTES", 0)
    with gpu_path():
        assert_same(train(algorithm("scaffold"), 4), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The test set is central")
def test_a_central_test_set_is_evaluated_in_the_block_with_the_first_local_layers(events):
    params = {"w": np.ones(3), "own": np.float32(0.5)}
    model = learning.from_jax(
        lambda p, x: x @ p["w"] + p["own"], params, loss=optax.l2_loss, local="own"
    )
    result = train(learning.fed_avg(model, TYPE, 0.1), 3, test=TEST)
    errors = TEST[0] @ result.weights["w"] + 0.5 - TEST[1]
    assert result.metrics[-1]["test_loss"] == pytest.approx(np.mean(errors**2) / 2, rel=1e-5)
    assert events.count("plain call") == 1


@pytest.mark.slow
def test_on_a_gpu_a_sampler_of_ones_own_may_have_cohorts_of_any_size(events):
    sizes = [2, 2, 0, 7, 8, 7, 8, 8, 7, 2, 2, 2]
    options = {"sampler": lambda round: np.arange(sizes[round]) % len(SIZES), "test": TEST}
    with one_at_a_time():
        expected = train(algorithm("scaffold"), len(sizes), **options)
    with gpu_path():
        assert_same(train(algorithm("scaffold"), len(sizes), **options), expected, rtol=1e-4)
    assert events.count("rounds") == 5  # Cohorts of 7 and of 8 have the same groups.
