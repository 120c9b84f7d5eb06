"""A spec from a TOML file, or from a run's `config.json`."""

import json
import shutil
from pathlib import Path

import pytest

from cli_helpers import spec_of
from helpers import DATA
from tff_jax import experiment
from tff_jax.experiment import files
from tff_jax.learning.runs.folder import config

FLAGS = "--data Zürich.csv --no-header --metric f1 --metric auc --algorithm fedprox --mu 1 --clip 2"
FLAT = """
data = "Zürich.csv"
header = false
metric = ["f1", "auc"]
algorithm = "fedprox"
mu = 1
clip = 2
clients-per-round = 4
"""
IN_TABLES = """
clients_per_round = 4
data = { source = "Zürich.csv", header = false }
[model]
metric = ["f1", "auc"]
[algorithm]
name = "fedprox"
mu = 1.0
clip = "2"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [FLAT, IN_TABLES], ids=["flat", "tables"])
def test_a_file_gives_the_spec_that_its_flags_do(text, encoding):
    Path("spec.toml").write_text(text, encoding, newline="\r\n")
    assert experiment.read_spec("spec.toml") == spec_of(f"{FLAGS} --clients-per-round 4")


def test_flags_override_the_file_even_with_their_defaults():
    Path("spec.toml").write_text("seed = 3\nrounds = 7\nmetric = ['f1']\nheader = false")
    found = spec_of("--seed 0 --config spec.toml --metric recall --header")
    assert found == spec_of("--rounds 7 --metric recall --header")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "round = 5", "no option 'round'. Did you mean rounds?"),
        ("a.toml", "config = 'a.toml'", "no option 'config'"),
        ("a.toml", "[algorithm]\nlearning-rate = 1", "no option 'learning_rate'"),
        ("a.toml", "[training]\nlr = 1", "no table [training]. The tables are [data], [model]"),
        ("a.toml", "[data]\nseed = 1", "Move seed from [data] to [algorithm]"),
        ("a.toml", "top-k = 0.1\n[algorithm]\ntop_k = 0.2", "gives top_k twice"),
        ("a.toml", "rounds = '5'", "rounds, '5', is not an integer"),
        ("a.toml", "lr = [0.1, 0.2]", "is not a number"),
        ("a.toml", "lr = nan", "beyond float32"),
        ("a.toml", "split = 2024-01-01", "is not a text"),
        ("a.toml", "[categories]\nblood = ['A']", "categories, {'blood': ['A']}, is not a text"),
        ("a.toml", "\ndata = wards.csv", "(at line 2, column 8)"),
        ("a.toml", "# Nothing.", "It has no options"),
        ("a.yaml", "rounds: 5", "not valid TOML"),
        ("a.toml", "lr = " + "[" * 5000, "a.toml"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", '{"lr": 0.1}', "no run's config.json"),
        ("a.json", "[]", "no run's config.json"),
        ("a.json", '{"version": 99, "spec": {}}', "from a newer tff-jax"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_file_is_named(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=name) as error:
        experiment.read_spec(name)
    assert message in str(error.value)


@pytest.mark.parametrize("sample", ["v1", "v2-wards", "v2-python"])
def test_an_older_runs_file_is_refused_with_the_fix(sample):
    with pytest.raises(ValueError, match=r"has no spec.*give the same command again"):
        experiment.read_spec(DATA / "runs" / sample)


def stored(line):
    """Writes the part of `config.json` that holds the spec of a command line."""
    content = {"version": config.VERSION, "spec": files.to_json(spec_of(line))}
    Path("config.json").write_text(json.dumps(content))
    return "config.json"


def test_a_runs_file_has_the_experiment_and_not_the_machine():
    shutil.copy("table.csv", "test.csv")
    line = "--no-header --noise-multiplier 0 --noise-seed 0 --test-fraction 0 --patience 2"
    path = stored(f"{line} --data table.csv --test-data test.csv --out run --quiet --device cpu")
    paths = {"data": Path.cwd() / "table.csv", "test_data": Path.cwd() / "test.csv"}
    assert experiment.read_spec(path) == spec_of(line).with_options(**paths)
    assert experiment.read_spec(stored("--data mnist")).data.source == "mnist"


@pytest.mark.parametrize("name", ["model", "attack"])
def test_a_runs_file_starts_no_code_unless_that_is_given_again(name):
    path = stored(f"--{name} mine:make")
    with pytest.raises(ValueError, match=f"add --{name} mine:make"):
        experiment.read_spec(path)
    assert experiment.read_spec(path, **{name: "mine:make"}) == spec_of(f"--{name} mine:make")
