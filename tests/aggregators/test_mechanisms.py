"""A new privacy mechanism is one class and a registration, and stored ones stay what they were."""

import dataclasses
import json
import math

import dp_accounting as dp
import jax
import numpy as np
import pytest

from tff_jax import aggregators, data, learning
from tff_jax._cli import main
from tff_jax._support import trees
from tff_jax.aggregators._privacy import ledger, registry
from tff_jax.aggregators._privacy.mechanism import Mechanism
from tff_jax.learning.runs.folder import privacy_file

SIZE = 4000
CLIENTS = data.from_arrays((np.zeros((6, SIZE), np.float32), np.zeros(6, np.float32)), np.arange(6))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Laplace(Mechanism):
    """For up to `SIZE` weights, whose L1 norm is at most the root of that times their L2 norm."""

    name = "laplace"
    samplers = (data.CyclicSampler,)

    def noise(self, key, round, like):
        keys = trees.split_key(jax.random.fold_in(key, round), like)
        return jax.tree.map(lambda key, x: SIZE**0.5 * jax.random.laplace(key, x.shape), keys, like)

    @classmethod
    def event(cls, noise_multiplier, rounds):
        return dp.LaplaceDpEvent(noise_multiplier)

    def unit(self, client):
        return f"strictly {client}"


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(registry, "MECHANISMS", [*registry.MECHANISMS, Laplace])


def laplace_epsilon(noise_multiplier, passes):
    accountant = dp.rdp.RdpAccountant().compose(dp.LaplaceDpEvent(noise_multiplier), passes)
    return pytest.approx(accountant.get_epsilon(1e-5))


def test_a_registered_mechanism_trains_is_accounted_and_resumes(registered, tmp_path):
    sampler = data.CyclicSampler(6, 3)
    private = aggregators.private_mean(sampler, epsilon=2.0, rounds=4, mechanism="laplace")
    noise = private.privacy.noise_multiplier
    model = learning.from_jax(lambda w, x: x @ w, np.zeros(SIZE), loss=lambda out, y: out + 0 * y)
    algorithm = learning.fed_avg(model, CLIENTS.batch_type(1), 1.0, aggregator=private)

    def train(rounds, **options):
        return learning.train(algorithm, CLIENTS, rounds, out=tmp_path, progress=False, **options)

    with pytest.raises(ValueError, match=r"PoissonSampler\. Use a CyclicSampler"):
        train(1, sampler=data.PoissonSampler(6, 3))

    # No client has a gradient, so the first step is the noise alone.
    drawn = train(1).weights * 3 / (noise * SIZE**0.5)
    assert np.abs(drawn).mean() == pytest.approx(1, abs=0.1)
    assert drawn.std() / np.abs(drawn).mean() == pytest.approx(2**0.5, abs=0.09)  # Not a normal's.

    epsilons = [row["epsilon"] for row in train(4).metrics]
    assert epsilons == [laplace_epsilon(noise, passes) for passes in (1, 1, 2, 2)]
    assert 1.99 < epsilons[-1] <= 2
    with pytest.raises(ValueError, match="Run at most 4"):
        train(5)

    guarantee = privacy_file.read(tmp_path)
    assert guarantee.unit.startswith("strictly one client")
    assert guarantee.ledgers == ([ledger.Spending(noise, "laplace", "CyclicSampler", 6, 3, 4)],)


def test_the_command_takes_a_registered_mechanism_with_its_sampler(registered, tmp_path):
    line = "train --model linear --clients 20 --rounds 1 --noise-multiplier 2 --mechanism laplace"
    assert main([*line.split(), "--quiet", "--out", str(tmp_path)]) == 0
    stored = json.loads((tmp_path / "privacy.json").read_text())
    ((entry,),) = stored["spent"]
    assert (entry["mechanism"], entry["sampler"]) == ("laplace", "CyclicSampler")
    assert stored["epsilon"] == laplace_epsilon(2.0, 1)


def test_a_new_mechanism_is_not_taken_for_a_gaussian(registered):
    """A server of sites would otherwise replace its noise, and a distribution be of other noise."""
    sampler = data.CyclicSampler(6, 3)
    private = aggregators.private_mean(sampler, noise_multiplier=2.0, mechanism="laplace")
    assert private.privacy.refusal_at_sites
    assert private.privacy.mark != aggregators.gaussian(1.0, 1.0, 3).privacy.mark
    assert aggregators.epsilon(private, sampler, 2, 1e-5, accountant="pld") == laplace_epsilon(2, 1)
    with pytest.raises(ValueError, match="laplace can't adapt its clipping"):
        aggregators.private_mean(
            sampler, noise_multiplier=2.0, mechanism="laplace", clip_norm=aggregators.quantile()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mechanism": "laplace"}, "no privacy mechanism 'laplace'.*gaussian, tree_aggregation"),
        ({"mechanism": "gaussian", "tree": True}, "another mechanism than 'gaussian'"),
    ],
)
def test_a_bad_choice_of_mechanism_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        aggregators.private_mean(data.CyclicSampler(6, 3), noise_multiplier=1.0, **options)


def bisected(spent, target):
    """Returns the noise multiplier that the first two releases chose for an epsilon."""
    low = 1e-2
    high = 1e4
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        if spent(middle) > target:
            low = middle
        else:
            high = middle
    return high


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("target", [0.05, 0.7, 1, 3, 8, 50, 1e3, 1e9])
def test_an_epsilon_gives_the_very_noise_that_stored_runs_began_with(target, tree):
    sampler = data.CyclicSampler(100, 10)

    def private(**options):
        return aggregators.private_mean(sampler, tree=tree, **options)

    def spent(noise):
        return aggregators.epsilon(private(noise_multiplier=noise), sampler, 35, 1e-5)

    noise = private(epsilon=target, rounds=35).privacy.noise_multiplier
    assert noise == bisected(spent, target)
    assert spent(noise) <= target
