"""A private run's secret, its limit, and what it owes to a run that it starts from."""

import dataclasses
import functools
import json
import shutil
import stat

import dp_accounting as dp
import jax
import numpy as np
import pytest

import tff_jax as tff
from learning_helpers import CLIENTS, DATA, MODEL, TYPE, algorithm, train, without_plots
from tff_jax import aggregators, data, learning
from tff_jax.learning.algorithms.algorithm import with_noise_seed
from tff_jax.learning.runs.folder import checkpoints, privacy_file
from tff_jax.learning.training import experiment

SAMPLER = data.PoissonSampler(6, 3)
CYCLIC = data.CyclicSampler(6, 3)  # The search for an epsilon's noise is quick with this one.


@pytest.fixture(autouse=True)
def no_plots():
    with without_plots():
        yield


@functools.cache
def private():
    aggregator = aggregators.private_mean(SAMPLER, noise_multiplier=2.0)
    return learning.fed_avg(MODEL, TYPE, 0.1, aggregator=aggregator)


@functools.cache
def limited():
    """Returns an algorithm whose noise is for epsilon 4, over four rounds of `CYCLIC`."""
    aggregator = aggregators.private_mean(CYCLIC, epsilon=4.0, rounds=4, delta=1e-3)
    return learning.fed_avg(MODEL, TYPE, 0.1, aggregator=aggregator)


@pytest.fixture
def cohorts(monkeypatch):
    """Those of all the rounds that are run."""
    found = []
    change = experiment.Experiment.change

    def noting(self, progress, trained):
        found.append(trained.outcome.plan.clients.tolist())
        return change(self, progress, trained)

    monkeypatch.setattr(experiment.Experiment, "change", noting)
    return found


@functools.cache
def rdp_epsilon(*events, delta=1e-5):
    accountant = dp.rdp.RdpAccountant()
    for event, count in events:
        accountant.compose(event, count)
    return pytest.approx(accountant.get_epsilon(delta), 1e-6)


def poisson(noise):
    return dp.PoissonSampledDpEvent(0.5, dp.GaussianDpEvent(noise))


def noise_key(state):
    return tuple(np.asarray(jax.tree.leaves(state)[-2]).tolist())  # The clients' key is the last.


@pytest.mark.parametrize("sampler", [SAMPLER, data.UniformSampler(6, 3), data.CyclicSampler(6, 2)])
def test_each_run_has_cohorts_of_its_own_unless_it_has_a_noise_seed(sampler, cohorts):
    for noise_seed in None, None, 5:
        train(private(), 20, sampler=sampler, noise_seed=noise_seed)
    public = [sampler(round).tolist() for round in range(20)]
    assert public != cohorts[:20] != cohorts[20:40]
    assert cohorts[40:] == public


def test_a_noise_seed_repeats_a_run_whose_figure_is_then_simulated(tmp_path, capsys):
    def weights(**options):
        return train(private(), 1, clients_per_round=6, **options).weights.tolist()

    assert weights() != weights()
    assert weights(noise_seed=1) == weights(noise_seed=1) != weights(noise_seed=2)
    learning.train(private(), DATA, 2, noise_seed=1, out=tmp_path)
    written = [(tmp_path / name).read_text() for name in ("metrics.csv", "privacy.json")]
    for text in [*written, capsys.readouterr().out.lower()]:
        assert text.count("epsilon") == text.replace("_", " ").count("simulated epsilon") > 0
    with pytest.raises(ValueError, match="noise_seed was 1 and is now None"):
        train(private(), 3, out=tmp_path)
    with pytest.raises(ValueError, match="noise_seed is for a private algorithm"):
        train(algorithm("fed_avg"), 1, noise_seed=1)


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_each_call_of_initialize_has_a_new_key_even_if_it_is_nested_or_loaded(engine, tmp_path):
    tff.save(private().initialize, tmp_path / "initialize.tffjax")
    nested = tff.federated_computation(lambda: private().initialize())
    loaded = tff.load(tmp_path / "initialize.tffjax")
    gaussian = aggregators.gaussian(1.0, 1.0, 3)
    by_hand = tff.federated_computation(lambda: gaussian.initialize(np.float32))
    with tff.create_local_execution_context(engine=engine):
        keys = [noise_key(each()) for each in [private().initialize, nested] * 2]
        keys += [tuple(loaded()["aggregator"][2]) for _ in range(2)]
        keys += [tuple(by_hand()[2]) for _ in range(2)]
    assert len({word for key in keys for word in key}) == 16  # Both words of each are random.


def test_an_initialize_is_not_exported_to_where_its_key_would_be_a_constant():
    with pytest.raises(ValueError, match=r"secret key.*noise_seed="):
        tff.to_hlo(private().initialize)


def test_an_initialize_with_its_key_built_in_gives_only_a_simulated_epsilon():
    seeded = with_noise_seed(private(), 0)
    foreign = tff.federated_computation(lambda: seeded.initialize())
    (row,) = train(dataclasses.replace(private(), initialize=foreign), 1).metrics
    assert "simulated_epsilon" in row


def test_a_sampler_without_a_seed_has_secret_cohorts_for_a_loop_by_hand():
    first, second = (data.PoissonSampler(1000, 100, seed=None) for _ in range(2))
    assert first(3).tolist() == first(3).tolist() != second(3).tolist()
    assert repr(first) == repr(second)


def test_only_its_checkpoints_tell_a_run_from_another_or_from_its_neighbour(tmp_path):
    x, y = CLIENTS[0]
    neighbour = data.from_clients(enumerate([(x + 1, y), *CLIENTS[1:]]))
    for name, clients in ("one", DATA), ("other", neighbour):
        train(private(), 2, clients, out=tmp_path / name, save_computations=True)
    files = [path for path in (tmp_path / "one").iterdir() if path.is_file()]
    assert {"config.json", "initialize.tffjax", "history.jsonl"} <= {path.name for path in files}
    for path in files:
        is_same = path.read_bytes() == (tmp_path / "other" / path.name).read_bytes()
        assert is_same or path.name == "weights.safetensors", path.name
    for path in (tmp_path / "one").glob("checkpoints/*"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(ValueError, match="data_digest is not what it was"):
        train(private(), 3, neighbour, out=tmp_path / "one")


def test_rounds_that_are_run_again_have_the_same_noise_and_cohorts(tmp_path, cohorts):
    first = train(private(), 8, out=tmp_path, checkpoint_every=4)
    stored = checkpoints.Checkpoints(tmp_path / "checkpoints", None)
    for lost in [8], [8, 4]:
        for number in lost:
            stored.path(number).unlink()
        again = train(private(), 8, out=tmp_path, checkpoint_every=4)
        assert again.weights.tolist() == first.weights.tolist()
    assert cohorts[8:] == cohorts[4:8] + cohorts[:8]
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="would spend its epsilon twice"):
        train(private(), 8, out=tmp_path)


def test_a_run_never_exceeds_the_epsilon_that_its_noise_was_chosen_for(tmp_path):
    with pytest.raises(ValueError, match=r"chosen for 4\. Run at most 4;"):
        train(limited(), 5, sampler=CYCLIC)
    with pytest.raises(ValueError, match="chosen for 4"):
        train(limited(), 4, clients_per_round=6)
    train(limited(), 2, sampler=CYCLIC, out=tmp_path)
    stored = checkpoints.Checkpoints(tmp_path / "checkpoints", None)
    checkpoint = stored.read(2)
    checkpoint.facts["spent"][0]["rounds"] = 3  # As after a round that was lost at sites.
    stored.write(2, checkpoint)
    with pytest.warns(UserWarning, match="ends after round 3"):
        rows = train(limited(), 4, sampler=CYCLIC, out=tmp_path).metrics
    noise = limited().aggregator.privacy.noise_multiplier
    assert len(rows) == 3
    assert 4 >= rows[-1]["epsilon"] == rdp_epsilon((dp.GaussianDpEvent(noise), 2), delta=1e-3)


def started(folder, built=None, **options):
    return (built or private()).varied(weights_of=learning.start_from(folder, MODEL, **options))


def test_warm_starts_add_up(tmp_path):
    train(private(), 3, out=tmp_path / "first")
    train(started(tmp_path / "first"), 2, out=tmp_path / "second")
    rows = train(started(tmp_path / "second"), 1).metrics
    assert rows[0]["epsilon"] == rdp_epsilon((poisson(2.0), 6))
    with pytest.raises(ValueError, match="what the earlier run spent") as refusal:
        train(started(tmp_path / "first", limited()), 4, sampler=CYCLIC)
    needed = float(str(refusal.value).split("noise_multiplier=")[1].split()[0])
    both = rdp_epsilon((poisson(2.0), 3), (dp.GaussianDpEvent(needed), 2), delta=1e-3)
    assert both.expected == pytest.approx(4, 0.01)


@pytest.mark.parametrize(
    ("earlier", "options", "message"),
    [
        ("fed_avg", {}, "has no privacy guarantee"),
        (None, {"noise_seed": 0}, "had its noise from a seed"),
        (None, {"dataset": DATA.select(range(5))}, "had other clients"),
    ],
)
def test_a_start_that_cannot_be_counted_is_refused_unless_it_is_public(
    earlier, options, message, tmp_path
):
    train(algorithm(earlier) if earlier else private(), 1, out=tmp_path / "first", **options)
    with pytest.raises(ValueError, match=f"{message}.*--public-start, or public=True"):
        train(started(tmp_path / "first"), 1)
    rows = train(started(tmp_path / "first", public=True), 1, out=tmp_path / "second").metrics
    assert rows[0]["epsilon"] == rdp_epsilon((poisson(2.0), 1))
    stored = json.loads((tmp_path / "second/privacy.json").read_text())
    assert stored["exemptions"] == ["public_start"]


def test_runs_compose_with_each_ones_passes_counted_anew(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders[:2]:  # Each does a third of a pass, in which a client may take part.
        train(private(), 1, sampler=data.CyclicSampler(6, 2), out=folder)
    assert privacy_file.composed(folders[:2]).epsilon == rdp_epsilon((dp.GaussianDpEvent(2.0), 2))
    train(algorithm("fed_avg"), 1, out=folders[2])
    assert privacy_file.composed(folders).epsilon == np.inf
    assert privacy_file.composed(folders[2:]) is None


def test_another_partition_has_other_units_though_its_ids_are_the_same(tmp_path):
    central = data.from_arrays(CLIENTS[3])
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        train(private(), 1, data.partition_iid(central, 6, seed=seed), out=tmp_path / name)
    assert "the partition made" in privacy_file.composed([tmp_path / "a", tmp_path / "b"]).unit
    assert "in each run" in privacy_file.composed([tmp_path / "a", tmp_path / "c"]).unit
    train(started(tmp_path / "a"), 1, data.partition_iid(central, 6, seed=0))
    with pytest.raises(ValueError, match="had other clients"):
        train(started(tmp_path / "a"), 1, data.partition_iid(central, 6, seed=1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"world": learning.World(availability=0.25)}, 50),
        ({"world": learning.World(availability=[1, 0] * 200), "dropout": 0.5}, 50),
        ({"world": learning.World(speed=[1, 0.1] * 200, deadline=2), "steps": 1}, 100),
    ],
)
def test_a_step_is_unbiased_when_clients_are_missing(options, expected):
    """Each client's update is 1, so that is what the mean step should be."""
    options = dict(options)
    sampler = data.PoissonSampler(400, 200, dropout=options.pop("dropout", 0))
    clients = data.from_arrays((np.ones((400, 1)), np.zeros(400)), np.arange(400))
    result = train(unit_updates(), 40, clients, sampler=sampler, noise_seed=0, **options)
    assert -result.weights[0] / 40 == pytest.approx(1, abs=0.06)
    assert result.metrics[0]["bytes_up"] == 4 * expected
    assert result.metrics[-1]["simulated_epsilon"] == rdp_epsilon((poisson(1.0), 40))


@functools.cache
def unit_updates():
    model = learning.from_jax(lambda w, x: x @ w, np.zeros(1), loss=lambda out, y: out + 0 * y)
    batch = data.from_arrays((np.ones((1, 1)), np.zeros(1))).batch_type(1)
    aggregator = aggregators.zeroing(9.0, aggregators.gaussian(1.0, 1.0, 200))
    return learning.fed_avg(model, batch, 1.0, aggregator=aggregator)
