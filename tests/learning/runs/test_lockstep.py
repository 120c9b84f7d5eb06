"""A sweep on a GPU's path, whose runs' blocks start as one launch."""

import functools
import threading

import jax
import optax
import pytest

from helpers import assert_same, gpu_path
from learning_helpers import CLIENTS, DATA, START, TYPE, fed_avg_at, without_plots
from tff_jax import learning
from tff_jax._cli import main
from tff_jax.learning.runs.folder import logs
from tff_jax.learning.training import rounds
from tff_jax_executor.series import launches, together

pytestmark = pytest.mark.slow

RATES = [0.01, 0.03, 0.1, 30.0]  # The last diverges.


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """The number of runs in each launch of rounds."""
    monkeypatch.setattr(rounds, "_BLOCK_SECONDS", 1e6)
    seen = []
    start = launches.Launch.start
    start_group = together._start_group

    def alone(launch):
        seen.extend([1] * bool(launch.written))
        start(launch)

    def in_a_group(group, known):
        seen.extend([len(group)] * bool(group[0].written))
        start_group(group, known)

    monkeypatch.setattr(launches.Launch, "start", alone)
    monkeypatch.setattr(together, "_start_group", in_a_group)
    with without_plots():
        yield seen


def sweep(out, seeds=2, make=fed_avg_at, before=lambda *_: None, rounds=30, **options):
    """Returns each run's result, by its seed and rate."""
    results = {}
    options |= {"clients_per_round": 3, "validation": CLIENTS[3], "progress": False}

    def run(out, seed, lr):
        before(seed, lr)
        algorithm = make(lr).varied(seed=seed)
        results[seed, lr] = learning.train(algorithm, DATA, rounds, seed=seed, out=out, **options)
        return results[seed, lr]

    learning.sweep(run, {"lr": RATES}, out, seeds=seeds, progress=False)
    return results


@functools.cache
def with_state():
    model = learning.from_jax(lambda w, x: x @ w, START, loss=optax.l2_loss)
    return learning.scaffold(model, TYPE, "lr", population=len(DATA), rates={"lr": 0.1})


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(
    "make", [fed_avg_at, lambda lr: with_state().varied(lr=lr)], ids=["fed_avg", "scaffold"]
)
def test_runs_together_end_as_they_do_alone(make, widths, tmp_path):
    options = {"seeds": 5, "make": make, "keep_best": True, "patience": 8}
    expected = sweep(tmp_path / "alone", **options)
    assert set(widths) == {1}
    assert len({len(result.metrics) for result in expected.values()}) > 3
    widths.clear()
    with gpu_path():
        results = sweep(tmp_path / "together", **options)
    assert widths[0] == 16 and len(widths) <= 8
    for key, result in expected.items():
        assert len(results[key].metrics) == len(result.metrics)
        if key[1] < 1:
            assert_same(results[key], result, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_an_error_stops_all_the_runs_and_the_sweep_resumes(tmp_path):
    def failing(seed, lr):
        if seed == 4:
            raise OSError("No disk.")

    threads = threading.active_count()
    with gpu_path():
        with pytest.raises(OSError, match="No disk"):
            sweep(tmp_path, seeds=5, before=failing, rounds=100)
        assert 0 < len(logs.read_csv(tmp_path / "lr=0.1/seed-0/metrics.csv")) < 100
        resumed = sweep(tmp_path, seeds=5, rounds=100)
    expected = sweep(tmp_path / "alone", seeds=1, rounds=100)
    assert_same(resumed[0, 0.1], expected[0, 0.1], rtol=1e-3, atol=1e-5)
    assert sum(thread.daemon for thread in threading.enumerate()) <= threads + 1


@functools.cache
def looping():
    def apply(w, x):
        total = jax.lax.stop_gradient(abs(x).sum())
        scale = jax.lax.while_loop(lambda s: s < 1, lambda s: 2 * s, total)
        return x @ w / scale

    model = learning.from_jax(apply, START, loss=optax.l2_loss)
    return learning.fed_avg(model, TYPE, "lr", rates={"lr": 0.1})


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("reason", ["deterministic", "callback", "setting", "memory", "loop"])
def test_runs_go_alone_where_company_could_matter(reason, widths, tmp_path):
    context = {"deterministic": {"deterministic": True}, "memory": {"memory": 200_000}}
    options = {
        "callback": {"callbacks": [lambda *_: None]},
        "loop": {"make": lambda lr: looping().varied(lr=lr)},
    }
    with (
        gpu_path(**context.get(reason, {})),
        jax.default_matmul_precision("highest" if reason == "setting" else None),
    ):
        sweep(tmp_path, seeds=1, rounds=2, **options.get(reason, {}))
    assert widths == [1] * 8


def test_the_commands_sweep_joins_its_seeds_and_rates(widths, tmp_path):
    line = "sweep --data synthetic --model linear --rounds 3 --vary lr=0.01,0.1 --seeds 2 --quiet"
    with gpu_path():
        assert main([*line.split(), "--out", str(tmp_path)]) == 0
    assert set(widths) == {4}
