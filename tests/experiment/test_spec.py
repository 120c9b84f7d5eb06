"""A spec's values, the rules on them, and the settings and the folder that follow from them."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from cli_helpers import spec_of
from helpers import DATA
from tff_jax import experiment
from tff_jax.experiment import ExperimentSpec, identity, rules
from tff_jax.experiment.options import declared_in
from tff_jax.experiment.spec import OPTIONS, PARTS


def test_no_two_fields_share_a_flag():
    assert len(OPTIONS) == sum(len(declared_in(part)) for part in PARTS.values())


def test_equal_values_give_equal_frozen_specs():
    given = ExperimentSpec().with_options(
        data=Path("a.csv"), lr=1, rounds=np.int64(5), metric="f1", clip=2, algorithm="FedAdam"
    )
    typed = spec_of("--data a.csv --lr 1.0 --rounds 5 --metric f1 --clip 2 --algorithm fedadam")
    assert repr(given) == repr(typed)
    assert len({given, typed}) == 1
    assert given.with_options(**dict.fromkeys(OPTIONS)) == ExperimentSpec()
    with pytest.raises(dataclasses.FrozenInstanceError):
        given.algorithm.lr = 2.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"round": 5}, "no option 'round'. Did you mean rounds?"),
        ({"zzz": 5}, "--help` lists them"),
        ({"rounds": 0}, "rounds, 0, is less than 1"),
        ({"rounds": 2.5}, "is not an integer"),
        ({"rounds": True}, "is not an integer"),
        ({"quantize": 17}, "is more than 16"),
        ({"lr": "0.1"}, "'0.1', is not a number"),
        ({"lr": 0}, "is not in (0, inf)"),
        ({"lr": 10**400}, "beyond float32"),
        ({"momentum": 1}, "is not in [0, 1)"),
        ({"rotate": "yes"}, "neither true nor false"),
        ({"optimizer": "lion"}, "is not one of 'sgd', 'momentum', 'adam'"),
        ({"model": ["mlp"]}, "is not a text"),
        ({"metric": [["f1"]]}, "is not a text"),
        ({"out": 3}, "is not a path"),
    ],
)
def test_a_wrong_value_is_named(options, message):
    with pytest.raises(ValueError) as error:
        ExperimentSpec().with_options(**options)
    assert message in str(error.value)


def test_a_part_or_a_spec_of_another_type_is_named():
    with pytest.raises(TypeError, match=r"data= takes a DataSpec.*with_options"):
        ExperimentSpec(data="digits")
    with pytest.raises(TypeError, match="use read_spec"):
        experiment.run("spec.toml")


# Each line breaks a rule, and what follows it mends that.
NEEDS = [
    ("--mu 0", "--algorithm ditto"),
    ("--staleness 0", "--algorithm fedbuff"),
    ("--clusters 3", "--algorithm kmeans"),
    ("--momentum 0.5", "--optimizer momentum"),
    ("--momentum 0.5", "--algorithm fedavgm"),
    ("--lora 2", "--model hf:bert"),
    ("--rotate", "--quantize 4"),
    ("--keep-best", "--validation-fraction 0.1"),
    ("--monitor loss", "--validation-fraction 0.1"),
    ("--attackers 0", "--attack little"),
    ("--deadline 3", "--bandwidth 10"),
    ("--shares 3", "--scheduler tcp://127.0.0.1:1"),
    ("--tree", "--noise-multiplier 0"),
    ("--mechanism gaussian", "--epsilon 1"),
    ("--delta 1e-6", "--epsilon 1"),
    ("--public-start --epsilon 1", "--start-from first"),
    ("--algorithm dp-fedavg", "--epsilon 1"),
    ("--timeout 300", "--kit server"),
]
# Each of the two is allowed alone.
CONFLICTS = [
    ("--steps 2", "--epochs 2"),
    ("--client-epochs 2", "--steps 2"),
    ("--epsilon 1", "--noise-multiplier 1"),
    ("--server-lr 1", "--algorithm fedsgd"),
    ("--unweighted", "--algorithm fednova"),
    ("--model mlp", "--algorithm kmeans"),
    ("--precision bfloat16", "--algorithm kmeans"),
    ("--device cpu", "--scheduler tcp://127.0.0.1:1"),
    ("--deterministic", "--scheduler tcp://127.0.0.1:1"),
    ("--aggregator median", "--epsilon 1"),
    ("--algorithm kmeans", "--epsilon 1"),
    ("--algorithm kmeans", "--kit server"),
    ("--model hf:bert", "--kit server"),
    ("--no-header", "--kit server"),
    ("--mechanism tree_aggregation --epsilon 1", "--kit server"),
    ("--mechanism gaussian --epsilon 1", "--tree --epsilon 1"),
    ("--speed 3", "--kit server"),
    ("--dropout 0.1", "--kit server"),
    ("--attack little", "--kit server"),
]


@pytest.mark.parametrize(("line", "needed"), NEEDS)
def test_an_option_is_refused_without_what_it_needs(line, needed):
    with pytest.raises(ValueError, match=f"{line.split()[0]} .*needs"):
        rules.check(spec_of(line))
    rules.check(spec_of(f"{line} {needed}"))


@pytest.mark.parametrize(("one", "other"), CONFLICTS)
def test_two_options_are_refused_together(one, other):
    rules.check(spec_of(one))
    rules.check(spec_of(other))
    with pytest.raises(ValueError):
        rules.check(spec_of(f"{one} {other}"))


# The folders in which the releases put these commands' runs.
FOLDERS = {
    "": "digits-fedavg-c1824b",
    "--rounds 5 --quiet --patience 3 --lr 0.1 --precision float32": "digits-fedavg-c1824b",
    "--data table.csv": "table-csv-fedavg-0b8dc6",
    "--data table.csv --lr 0.1": "table-csv-fedavg-498502",
    "--data table.csv --no-header --test-fraction 0": "table-csv-fedavg-3ac2a8",
    "--algorithm FedProx --mu 0 --metric f1 --metric auc --clip 1": "digits-fedprox-5498df",
    "--precision bfloat16 --seed 2": "digits-fedavg-6f7a81",
    "--epsilon 1 --noise-seed 0 --attackers 0 --keep-best": "digits-fedavg-6268d4",
    "--model hf:bert --lora 2": "digits-fedavg-eeab13",
    "--data synthetic:1,1 --optimizer sgd --dropout 0.5": "synthetic-1-1-fedavg-25fb4a",
}


@pytest.mark.parametrize("line", FOLDERS)
def test_a_command_keeps_its_default_folder(line):
    assert identity.default_folder(spec_of(line)) == Path("runs", FOLDERS[line])


def test_a_command_keeps_its_stored_settings():
    stored = json.loads((DATA / "runs/v2-wards/config.json").read_text())["settings"]
    settings = identity.settings(spec_of("--data wards --label-column cost --model linear"))
    settings = json.loads(json.dumps(settings))
    differing = {name for name in settings if settings[name] != stored.get(name)}
    assert differing == {"epochs", "lr", "sampler"}  # The run has chosen those.
