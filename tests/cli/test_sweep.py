"""`tff-jax sweep`, and the options of `train` that a paper's experiments need."""

import csv
import json
from pathlib import Path
from unittest import mock

import pytest
import safetensors.numpy

from cli_helpers import TABLE, metrics, spec_of
from helpers import assert_same, count_compiles
from learning_helpers import without_plots
from tff_jax import data, experiment, learning
from tff_jax._language.tracing import tracer

SMALL = f"{TABLE} --model linear --rounds 4 --clients-per-round 4"
OWN = """
import optax
from tff_jax import learning

def attack(fraction, population):
    return learning.Attack(fraction, population, update=lambda _, x: optax.tree.scale(-3, x))

def model(task, seed):
    return learning.builtin_model("linear", task, seed=seed)
"""


def summary(folder):
    with open(Path(folder, "summary.csv")) as file:
        return list(csv.DictReader(file))


def weights(folder):
    return safetensors.numpy.load_file(Path(folder, "weights.safetensors"))


@pytest.mark.slow
def test_rates_and_seeds_share_one_program_and_each_run_is_its_commands(cli):
    flags = f"{SMALL} --validation-fraction 0.2 --keep-best"
    traced = []
    for number, grid in enumerate(["lr=0.5", "lr=0.001,0.5,1e30 --seeds 2"]):
        with (
            count_compiles() as compiles,
            mock.patch.object(tracer, "trace", wraps=tracer.trace) as spy,
        ):
            text = cli(f"sweep {flags} --vary {grid} --target 0.7 --out s{number}")
        traced.append(spy.call_count)
    assert traced[1] <= traced[0] + 5  # Each further run saves its first weights, as a constant.
    assert len(compiles) <= 1  # The command describes its optimizer, once.
    rows = summary("s1")
    assert [(row["lr"], row["best"]) for row in rows[:2]] == [("0.001", "False"), ("0.5", "True")]
    assert rows[2]["status"] == "diverged with seed 0 1"
    assert "diverged with seed 0 1" in text

    cli(f"train {flags} --lr 0.5 --seed 1 --out single")
    files = [path.name for path in Path("single").iterdir() if path.is_file()]
    assert len(files) >= 8
    for name in files:
        assert Path("s1/lr=0.5/seed-1", name).read_bytes() == Path("single", name).read_bytes(), (
            name
        )
    assert "Resuming after round 4" in cli(
        f"train {flags} --lr 0.5 --rounds 5 --out s1/lr=0.5/seed-0"
    )
    assert "has done 5 rounds already" in cli(f"sweep {flags} --vary lr=0.5 --out s1", 1)
    cli("plot s1 --against bytes -o bytes.svg")
    assert "Give its clients a speed" in cli("plot s1 --against time", 2)
    assert "again with --per-client" in cli("plot s1 --against clients", 2)


@pytest.mark.slow
def test_an_option_is_left_out_where_it_has_no_effect(cli):
    world = "--speed lognormal:20,1 --bandwidth 100 --availability 0.8 --deadline 9"
    flags = f"{SMALL} --lr 0.3 {world} --client-epochs uniform:1,3 --buffer 3 --per-client"
    cli(f"sweep {flags} --vary algorithm=fedbuff,ditto --vary staleness=0,1 --out s")
    assert [(row["algorithm"], row["staleness"]) for row in summary("s")] == [
        ("fedbuff", "0"),
        ("fedbuff", "1"),
        ("ditto", ""),
    ]
    task = data.load("table.csv", client_column="clinic", label_column="outcome")
    model = learning.builtin_model("linear", task)
    batch = task.train.batch_type(10)
    given = learning.World("lognormal:20,1", 100, 0.8, "uniform:1,3", 9)
    buffered = learning.fed_buff(model, batch, 0.3, buffer=3, staleness=1)
    wanted = learning.train(
        buffered, task.train, 4, clients_per_round=4, world=given, progress=False
    )
    ours = metrics("s/algorithm=fedbuff,staleness=1.0/seed-0")[-1]
    assert {name: float(ours[name]) for name in wanted.metrics[-1]} == pytest.approx(
        wanted.metrics[-1], 1e-5
    )
    assert float(metrics("s/algorithm=ditto/seed-0")[-1]["test_personal_accuracy"]) > 0.8
    for axis in "time", "clients":
        cli(f"plot s --against {axis} -o {axis}.svg")
        assert "algorithm=ditto" in Path(f"{axis}.svg").read_text()


@pytest.mark.slow
def test_attacks_and_functions_of_ones_own(cli):
    Path("theirs.py").write_text(OWN)
    flags = f"{SMALL} --lr 0.3 --seed 2 --attackers 0.5 --aggregator median"
    cli(f"sweep {flags} --vary attack=none,scale:-3,flip-labels --out s")
    honest, scaled, flipped = (float(row["test_loss_mean"]) for row in summary("s"))
    assert honest < min(scaled, flipped)
    cli(f"train {flags} --model theirs:model --attack theirs:attack --out own")
    assert_same(weights("own"), weights("s/attack=scale--3/seed-2"))
    assert json.loads(Path("own/config.json").read_text())["settings"]["attack"]["fraction"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ('--vary class-weights=none,"1,0.01"', "not the same function"),
        ('--vary class-weights=none,"1,0.01" --monitor accuracy', None),
        ("--vary no-standardize=false,true", None),
        ("--vary test-fraction=0.1,0.3", "differ in their validation examples"),
        ("--vary algorithm=fedavg,ditto", "validation_loss and validation_personal_loss"),
    ],
)
@pytest.mark.usefixtures("shared_rounds")
def test_settings_are_ranked_only_by_what_they_share(cli, options, reason):
    line = f"sweep {SMALL} --lr 0.1 --validation-fraction 0.2 {options} --out s"
    text = cli(line, 1 if reason else 0)  # Here, a warning is an error.
    marks = sorted(row["best"] for row in summary("s"))
    assert marks == (["", ""] if reason else ["False", "True"])
    assert (reason or "best") in text


@pytest.mark.usefixtures("shared_rounds")
def test_stopping_early_and_starting_from_a_run(cli):
    flags = f"{SMALL} --lr 1e-30 --validation-fraction 0.1"
    cli(f"train {SMALL} --lr 0.5 --out first")
    text = cli(f"train {flags} --start-from first --patience 2 --keep-best --out second")
    assert "Stopped after round 3" in text and "Kept round 1" in text
    assert_same(weights("second"), weights("first"))


@pytest.mark.usefixtures("shared_rounds")
def test_a_warm_start_is_never_tested_on_what_the_earlier_run_trained_on(cli):
    def test_digest(run):
        return json.loads(Path(run, "config.json").read_text())["settings"]["test_digest"]

    rows = [f"{n * 7 % 61},{n % 7},{n % 2}\n" for n in range(60)]
    for name in "old.csv", "copy.csv":
        Path(name).write_text("".join(["a,b,label\n", *rows]))
    train = "train --model linear --lr 0.1 --rounds 1 --clients 2"
    cli(f"{train} --data old.csv --seed 3 --out first")
    cli(f"{train} --data copy.csv --seed 4 --start-from first --out second")
    cli(f"{train} --data old.csv --seed 5 --start-from second --out third")
    assert test_digest("first") == test_digest("second") == test_digest("third")
    warm = f"{train} --start-from first --out fourth"
    assert "test fraction, 0.2" in cli(f"{warm} --data copy.csv --test-fraction 0.5", 1)
    Path("old.csv").write_text("".join(["a,b,label\n", *rows, "60,4,0\n"]))
    assert "may have trained on this test set" in cli(f"{warm} --data old.csv", 1)
    cli(f"{warm} --data old.csv --test-fraction 0")


@pytest.mark.usefixtures("shared_rounds")
def test_a_file_and_python_go_on_with_the_same_sweep(cli):
    Path("spec.toml").write_text("lr = 5\nseed = 1")
    text = cli(f"sweep {SMALL} --config spec.toml --vary lr=1")
    (folder,) = Path("runs").iterdir()
    assert f"to {folder}" in text
    with without_plots():
        rows = experiment.sweep(spec_of(f"{SMALL} --config spec.toml"), {"lr": [1, 0.5]})
    assert [row["lr"] for row in rows] == [1, 0.5]
    runs = sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/seed-*"))
    assert runs == ["lr=0.5/seed-1", "lr=1.0/seed-1"]


@pytest.mark.slow
def test_a_sweep_at_sites_gives_what_a_simulated_one_does(cli, federation):
    federation.start()
    sweep = "sweep --model linear --rounds 1 --test-fraction 0 --vary lr=0.1,0.3"
    cli(f"{sweep} --kit kits/server --timeout 60 --out real")
    cli(f"{sweep} --data data --label-column outcome --out simulated")
    for run in "lr=0.1/seed-0", "lr=0.3/seed-0":
        assert_same(weights(f"real/{run}"), weights(f"simulated/{run}"), 0, 3e-7)
    assert experiment.read_spec(f"real/{run}").federation.kit == federation.kits / "server"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep --vary epoch=1,2", "Did you mean epochs?"),
        ("sweep --vary lr", "such as lr=0.1,0.01"),
        ("sweep --vary lr=0.1,fast", "'fast' is not a valid"),
        ("sweep --vary lr=0.1,0.10", "given twice"),
        ("sweep --vary lr=0.1 --lr 0.2", "Give each option once"),
        ("sweep --vary seed=1,2", "Use --seeds"),
        ("sweep --vary kit=a,b", "It is for real sites"),
        ("sweep --vary min-sites=2,3", "It is for real sites"),
        ("sweep --kit server --vary test-fraction=0.1,0.2", "can be subtracted"),
        ("sweep --kit server --min-sites 2 --seeds 2", "A sweep needs all the sites"),
        ("sweep --vary config=a,b", "config can't be varied"),
        ("sweep --vary device=cpu,gpu", "Make a sweep for each value"),
        ("sweep --vary target=0.5,0.9", "target can't be varied"),
        ("sweep --vary lr=1,2 --mu 1", "--mu needs --algorithm fedprox"),
        ("sweep --vary aggregator=multi-krum:1,2,mode", "got 'mode'"),
        ("sweep --target high", "--target must be"),
        ("sweep --seeds 1000000000000", "from 1 to 100,000 runs"),
        ("train --patience 3", "needs --validation-fraction"),
        ("train --deadline 3", "needs --speed or --bandwidth"),
        ("train --speed fast", "speed must be a number, uniform"),
        ("train --attack scale", "--attack must be one of"),
        ("train --buffer 3", "needs --algorithm fedbuff"),
    ],
)
def test_mistakes_are_named_before_any_run(cli, line, message):
    assert message in cli(line, 2)
    assert not Path("runs").exists()
