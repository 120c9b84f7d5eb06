"""The `tff-jax` command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from sklearn import metrics as sk

import tff_jax as tff
from cli_helpers import TABLE, metrics
from helpers import DATA, clients, product_dtypes, run_python
from tff_jax._cli import main, train

SHORT = f"train {TABLE} --model linear --rounds 12 --clients-per-round 5 --out run"


@pytest.mark.slow
def test_no_arguments_train_on_digits_and_the_same_command_resumes(cli):
    assert "round 100" in cli("train")
    (folder,) = Path("runs").iterdir()
    assert float(metrics(folder)[-1]["test_accuracy"]) > 0.9
    weights = safetensors.numpy.load_file(folder / "weights.safetensors")
    assert [x.shape for n, x in sorted(weights.items()) if "kernel" in n] == [
        (64, 200),
        (200, 200),
        (200, 10),
    ]
    assert "Resuming after round 100" in cli("train --rounds 102")
    assert [int(row["round"]) for row in metrics(folder)] == list(range(1, 103))
    assert "lr was 0.1 and is now 0.2" in cli(f"train --rounds 103 --lr 0.2 --out {folder}", 1)


def described(path):
    """Looks up such as "aggregator.bits" in `config.json`, which describes what the run used."""
    found = json.loads(Path("run/config.json").read_text())
    for key in path.split("."):
        found = found[key]
    return found


def moves(rate, decay):
    """Describes plain SGD as `config.json` does: by its moves on falling gradients."""
    steps = np.array([0, 1, 2, 9, 99, 999])
    return {"relative": pytest.approx(rate * decay**steps / (steps + 1), 1e-4)}


# Each command, with what the algorithm that it ran must show of its flags.
LEARNERS = {
    "--algorithm fedsgd --lr 1 --sampler weighted": {"algorithm.name": "fed_sgd"},
    "--algorithm fedprox --mu 0.1 --steps 3 --unweighted --aggregator secure:5": {
        "algorithm.mu": 0.1,
        "algorithm.weighted": False,
        "settings.steps": 3,
        "aggregator.total.name": "secure_sum",
    },
    "--algorithm fedavgm --momentum 0.5 --clip quantile:0.8 --zero 100": {
        "algorithm.momentum": 0.5,
        "aggregator.name": "zeroing",
        "aggregator.inner.name": "clipping",
    },
    "--algorithm fedadam --server-lr 0.1 --top-k 0.5 --quantize 4 --rotate": {
        "algorithm.rates.server_lr": 0.1,
        "aggregator.fraction": 0.5,
        "aggregator.inner.bits": 4,
        "aggregator.inner.rotate": True,
    },
    "--algorithm fedadagrad --server-lr 0.2 --aggregator multi-krum:1,2 --dropout 0.2": {
        "aggregator.select": 2,
        "settings.sampler.dropout": 0.2,
    },
    "--algorithm scaffold --aggregator trimmed-mean:0.2 --partition dirichlet:0.5 --clients 6": {
        "algorithm.population": 6,
        "aggregator.name": "trimmed_mean",
    },
    "--algorithm fednova --optimizer momentum --partition quantity:1 --clients 6": {
        "algorithm.name": "fed_nova"
    },
    "--algorithm mime --lr-decay 0.9 --aggregator geometric-median": {
        "algorithm.optimizer": moves(0.1, decay=0.9),
        "aggregator.name": "geometric_median",
    },
    "--algorithm mimelite --optimizer momentum --local output/bias": {
        "algorithm.name": "mime_lite"
    },
    "--algorithm dp-fedavg --noise-multiplier 0.2 --clip quantile:0.5": {
        "aggregator.noise_multiplier": 0.2
    },
    "--noise-multiplier 0.2 --tree --unnoised-metrics": {"aggregator.name": "tree_aggregation"},
}


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), LEARNERS.items(), ids=list(LEARNERS))
def test_algorithms_aggregators_and_privacy_learn(options, expected, cli):
    if "noise" in options:  # Then the columns are left in their own scales.
        x = np.random.default_rng(0).normal(size=(400, 2))
        np.savez("table.npz", x=x, outcome=x[:, 0] > x[:, 1], clinic=np.arange(400) % 8)
        options += " --data table.npz --categories outcome=0,1 --noise-seed 0"
    cli(f"{SHORT} {options} --eval-every 12")
    assert float(metrics()[-1]["test_accuracy"]) > 0.85
    assert {path: described(path) for path in expected} == expected


FEW_DIGITS = "--clients 40 --clients-per-round 2 --test-fraction 0.05"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        f"--model cnn {FEW_DIGITS} --partition shards:10",
        f"--model lstm {FEW_DIGITS} --freeze lstm/bias",
        "--algorithm kmeans",
        "--data play.txt --lr 1",
    ],
)
def test_models_lower_the_loss(options, cli):
    Path("play.txt").write_text(f"ONE:\n{'to and fro ' * 90}\n\nTWO:\n{'fro and to ' * 50}\n")
    cli(f"train --rounds 4 --out run {options}")
    assert float(metrics()[-1]["test_loss"]) < float(metrics()[0]["test_loss"])


def test_a_model_of_ones_own_learns_and_its_run_repeats_from_its_config(cli, monkeypatch):
    Path("mine.py").write_text(
        "import numpy as np, tff_jax as tff\n"
        "def make(task):\n"
        "    return tff.learning.from_jax(lambda w, x: x @ w, np.zeros((2, len(task.classes))))\n"
    )
    Path("spec.toml").write_text(
        "model = 'mine:make'\nrounds = 2\nout = 'run'\n"
        "[data]\nsource = 'table.csv'\nclient-column = 'clinic'\nlabel-column = 'outcome'\n"
    )
    cli("train --config spec.toml")
    assert "Resuming after round 2" in cli(f"train {TABLE} --model mine:make --rounds 4 --out run")
    assert float(metrics()[-1]["test_loss"]) < float(metrics()[0]["test_loss"])

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("train --config ../run/config.json --model mine:make --out run")
    for name in "metrics.csv", "weights.safetensors", "config.json":
        assert Path("run", name).read_bytes() == Path("../run", name).read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data nowhere.csv", "no file or folder 'nowhere.csv'"),
        ("train --data table.csv", "Name its label column"),
        (f"train {TABLE} --label-column outcom", "Did you mean 'outcome'"),
        (f"train {TABLE} --model cnn", "needs images"),
        (f"train {TABLE} --clients-per-round 9", "only 8 clients"),
        (f"train {TABLE} --clients 3", "add --partition"),
        ("train --model resnet", "linear, mlp, cnn, lstm, hf:NAME or module:function"),
        ("train --model absent:make", "No module named 'absent'"),
        ("train --model math:nothing", "no function 'nothing'"),
        ("train --partition shards:two", "--partition must be one of"),
        ("train --partition dirichlet:0", "alpha must be"),
        ("train --rounds 0", "--rounds"),
        ("train --lr nan", "--lr"),
        ("train --lr 1e39", "'--lr': 1e39 is beyond float32"),
        ("train --noise-multiplier 1e-200", "'--noise-multiplier': 1e-200 is beyond"),
        ("train --clip 1e308", "In --clip, 1e+308 is beyond"),
        ("train --partition dirichlet:1e308", "In --partition"),
        (f"train --rounds {10**400}", "'--rounds'"),
        ("train --batch-size 50000000", "nearly all padding"),
        ("train --model :", "or module:function"),
        ("train --metric f2", "The built-in ones are"),
        ("train --metric r2", "needs a regression"),
        ("train --class-weights 1,9", "2 class weights for a model of 10"),
        ("train --class-weights balanced --noise-multiplier 1", "void the privacy guarantee"),
        ("train --accountant pld", "--accountant needs"),
        ("train --epsilon 1 --accountant pld --sampler uniform", "can't account for uniform"),
        (f"train {TABLE} --categories outcome=well,dead", "has 'ill'. Add it"),
        ("train --round 5", "--rounds"),
        ("train --mu 0", "--mu needs --algorithm fedprox"),
        ("train --algorithm dp-fedavg", "--noise-multiplier or --epsilon"),
        ("train --epsilon 1 --aggregator median", "only for the mean"),
        ("train --noise-multiplier 1 --algorithm scaffold", "void the privacy guarantee"),
        ("train --epsilon 1 --mechanism laplace", "no privacy mechanism 'laplace'"),
        ("train --config absent.toml", "No such file or directory: absent.toml"),
        ("train --config table.csv", "not valid TOML"),
        (f"train {TABLE} --model linear --out table.csv", "is a file"),
        ("plot .", "no metrics.csv"),
        ("plot table.csv", "no column `round`"),
        ("run table.csv", "neither a file from tff_jax.save"),
    ],
)
def test_a_mistake_gets_one_line(line, message, cli, capsys):
    assert main(line.split()) in (1, 2)
    error = capsys.readouterr().err
    assert error.startswith("Error: ")
    assert (error.count("\n"), message in error) == (1, True), error


@pytest.mark.slow
def test_metrics_and_class_weights_are_scikit_learns(cli):
    printed = cli(f"{SHORT} --metric F1 --metric auc --metric confusion_matrix --class-weights 1,9")
    task = tff.data.load("table.csv", client_column="clinic", label_column="outcome")
    x, y = (np.concatenate([task.test[client][name] for client in task.test]) for name in "xy")
    weights = safetensors.numpy.load_file("run/weights.safetensors")
    last = metrics()[-1]
    chances = scipy.special.softmax(x @ weights["output/kernel"] + weights["output/bias"], 1)
    expected = {
        "test_f1": sk.f1_score(y, chances.argmax(1)),
        "test_roc_auc": sk.roc_auc_score(y, chances[:, 1]),
        "test_loss": sk.log_loss(y, chances, sample_weight=1 + 8 * y),
    }
    assert {name: float(last[name]) for name in expected} == pytest.approx(expected, 1e-5)
    confusion = json.loads(last["test_confusion_matrix"])
    assert confusion == sk.confusion_matrix(y, chances.argmax(1)).tolist()
    assert f"test roc auc {expected['test_roc_auc']:.4f}" in printed
    assert 0 < float(last["train_f1"]) < 1


@pytest.mark.slow
def test_a_regression_has_r2_and_fails_if_it_diverges(cli):
    command = "train --data table.csv --client-column clinic --label-column weight"
    cli(f"{command} --model linear --rounds 20 --out run")
    task = tff.data.load("table.csv", client_column="clinic", label_column="weight")
    y = np.concatenate([task.test[client]["y"] for client in task.test])
    last = metrics()[-1]
    assert float(last["test_r2"]) == pytest.approx(1 - float(last["test_loss"]) / y.var(), 1e-4)

    cli(f"{command} --lr 0.001 --rounds 4 --out mild")  # Both rates run on one compiled round.
    assert float(metrics("mild")[-1]["test_loss"]) < float(metrics("mild")[0]["test_loss"])
    assert "diverged" in cli(f"{command} --lr 0.9 --out wild", 1)
    assert 3 <= len(metrics("wild")) < 30


def test_help_lists_every_flag_and_does_not_load_jax():
    code = """
        import sys
        from tff_jax._cli import main
        main(["train", "--help"])
        assert not {"jax", "matplotlib"} & set(sys.modules)
    """
    text = run_python(code)
    assert all(param.opts[0] in text and param.help for param in train.train.params)
    usual = re.findall(r"^  (--[\w-]+)", text.split("Usual options:")[1].split("\n\n")[0], re.M)
    assert {"--data", "--model", "--algorithm", "--rounds", "--lr", "--config"} < set(usual)
    assert len(usual) <= 13


@pytest.mark.slow
def test_precision_narrows_the_products_and_still_learns(cli):
    command = f"{SHORT} --algorithm fedyogi --server-lr 0.1 --aggregator median --sampler poisson"
    cli(f"{command} --precision bfloat16 --deterministic")
    assert described("algorithm.name") == "fed_yogi"
    assert described("aggregator.name") == "median"
    assert described("settings.sampler.kind") == "PoissonSampler"
    assert product_dtypes(tff.load("run/next.tffjax")) == {"bf16"}
    assert float(metrics()[-1]["test_accuracy"]) > 0.9
    assert "bfloat16" in cli(f"{command} --rounds 13", 1)


def test_plot_compares_runs(cli):
    for name in "_first", "$second^$":
        Path("runs", name).mkdir(parents=True)
        Path("runs", name, "metrics.csv").write_text("round,test_loss,x\n1,,\n2,1,3\n3,,\n")
    cli("plot runs -o figures/both.svg")
    drawn = Path("figures/both.svg").read_text()
    assert all(text in drawn for text in ["test loss", "_first", r"second^"])
    assert "Did you mean 'test_loss'" in cli("plot runs --metric testloss", 2)


def test_inspect_a_dataset_prints_ids_as_text(cli):
    Path("odd.csv").write_text("client,x,label\n\x1b[2J,1,a\n\x1b[2J,2,a\n007,3,b\n007,4,b\n")
    text = cli("inspect odd.csv")
    assert all(
        part in text for part in ["2 clients, 4 examples", "Label skew: 0.500", "'007'", r"\x1b[2J"]
    )
    assert "\x1b" not in text
    assert "école 3" in cli(f"inspect {DATA / 'datasets' / 'tff.sqlite'}")


def test_inspect_run_and_export_a_computation(cli):
    scale = tff.jax_computation(lambda x, by: x * by)

    @tff.federated_computation(clients((np.float32, [2])), clients(np.float32))
    def total(x, by):
        return {"sum": tff.federated_sum(tff.federated_map(scale, (x, by))), "by": by}

    tff.save(total, "total.tffjax")
    assert all(
        part in cli("inspect total.tffjax")
        for part in [str(total.type_signature), "at clients", "StableHLO"]
    )
    cli("export total.tffjax")
    assert "  HLO" in cli("inspect total.pb")
    assert "overwrite" in cli("export total.pb", 2)
    arguments = {"by": [1, 10], "x": [[1, 2], [3, 4]]}
    Path("in.json").write_text(json.dumps(arguments), "utf-16")
    np.savez("in.npz", **arguments)
    for line in "run total.tffjax in.json", "run total.pb in.npz --engine reference":
        assert json.loads(cli(line)) == {"sum": [31, 42], "by": [1, 10]}
    cli("run total.tffjax in.json --out out.npz")
    with np.load("out.npz") as result:
        assert (result["sum"].tolist(), result["by/1"]) == ([31, 42], 10)
    Path("in.json").write_text('{"by": [1, "x"], "x": [[1, 2], [3, 4]]}')
    assert "argument.by[client 1]" in cli("run total.tffjax in.json", 1)
    assert "takes a file with an argument" in cli("run total.tffjax", 2)
