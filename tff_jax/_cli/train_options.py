"""The options of `tff-jax train`."""

import functools

import click

from tff_jax._cli import options
from tff_jax._cli.options import (
    BELOW_ONE,
    COUNT,
    PATH,
    POSITIVE,
    UP_TO_ONE,
    Number,
    option,
    section,
)

_ALGORITHMS = (
    "fedavg fedsgd fedprox fedavgm fedadam fedyogi fedadagrad scaffold fednova mime mimelite "
    "fedbuff ditto dp-fedavg kmeans"
).split()

SECTIONS = [
    section(
        "Data",
        option(
            "--data PATH",
            str,
            "A file, a folder, or digits, synthetic[:ALPHA,BETA], mnist, fashion-mnist, "
            "federated-emnist or cifar-100.",
            "digits",
        ),
        *options.READING,
        *options.MEANING,
        option(
            "--partition SPEC",
            str,
            "iid, shards:N, dirichlet:ALPHA or quantity:SIGMA. By default the data's own "
            "clients, or else iid.",
        ),
        option(
            "--clients N", COUNT, "To partition among.  [default: 100, or fewer for few examples]"
        ),
        option(
            "--validation-fraction F",
            Number(0, 1, True, True),
            "Of each client's examples, to hold out and judge the rounds on. A private run holds "
            "out whole clients, as it does to test on.",
        ),
    ),
    section(
        "Model",
        option(
            "--model NAME",
            str,
            "linear, mlp, cnn, lstm; a pretrained hf:NAME_OR_FOLDER; or your own module:function, "
            "which takes the data.Task, and perhaps the seed, and returns a learning.Model.  "
            "[default: mlp, or lstm for text]",
        ),
        option(
            "--lora RANK", click.IntRange(1, 4096), "Of an hf: model, train only LoRA adapters."
        ),
        option(
            "--max-length N",
            COUNT,
            "The tokens of a text that an hf: model gets.  [default: the longest's, up to 128]",
        ),
        option(
            "--start-from RUN",
            str,
            "Begin with the weights that the run in that folder ended with.",
        ),
        option(
            "--freeze PATTERN",
            str,
            "Weights not to train, such as dense_0. Repeatable.",
            multiple=True,
        ),
        option(
            "--local PATTERN", str, "Weights that stay on each client. Repeatable.", multiple=True
        ),
        option(
            "--class-weights SPEC", str, "In the loss: balanced, or one for each class, as in 1,9."
        ),
        option(
            "--metric NAME",
            str,
            "precision, recall, f1, balanced_accuracy, roc_auc, average_precision, top_K_accuracy, "
            "confusion_matrix, perplexity, rmse, mae or r2. Repeatable.",
            multiple=True,
        ),
        option(
            "--precision",
            click.Choice(["float32", "bfloat16"]),
            "What the model computes in. Weights, updates and sums stay float32.",
            "float32",
        ),
    ),
    section(
        "Algorithm",
        option(
            "--algorithm NAME",
            click.Choice(_ALGORITHMS, False),
            ", ".join(_ALGORITHMS) + ".",
            "fedavg",
        ),
        option("--rounds N", COUNT, "Asking for more later continues the run.", 100),
        option("--epochs N", COUNT, "Of local work in a round.  [default: 1]"),
        option("--steps N", COUNT, "Batches in a round, instead of epochs."),
        option("--batch-size N", COUNT, "Examples in a local step.", 10),
        option(
            "--lr RATE",
            POSITIVE,
            "The clients' learning rate; for fedsgd, the server's. Without it, linear and mlp on a "
            "table get a rate, a decay and epochs that suit the data, and an hf: model a rate.",
            0.1,
        ),
        option("--lr-decay F", UP_TO_ONE, "Multiplies it each round."),
        option(
            "--optimizer",
            click.Choice(["sgd", "momentum", "adam"]),
            "The one that --lr is for. An hf: model gets adam.",
            "sgd",
        ),
        option(
            "--server-lr RATE",
            POSITIVE,
            "[default: 1, or 0.01 for fedadam, fedyogi and fedadagrad]",
        ),
        option("--momentum F", BELOW_ONE, "Of fedavgm or --optimizer momentum.  [default: 0.9]"),
        option(
            "--mu F",
            Number(0),
            "The strength of the proximal term.  [default: 0.01 for fedprox, 0.1 for ditto]",
        ),
        option(
            "--buffer N",
            COUNT,
            "The updates in a step of fedbuff.  [default: half of --clients-per-round]",
        ),
        option(
            "--staleness A",
            Number(0),
            "One that is T steps old counts 1 / (1 + T)^A.  [default: 0.5]",
        ),
        option("--clusters N", COUNT, "For kmeans.  [default: the number of classes]"),
        option("--unweighted", bool, "Count each client once, not by its number of examples."),
    ),
    section(
        "Validation",
        option(
            "--monitor METRIC",
            str,
            "What the rounds and a sweep's settings are judged by.  [default: loss]",
        ),
        option("--keep-best", bool, "End with the weights of the best round."),
        option("--patience N", COUNT, "Stop after so many evaluations with no gain."),
    ),
    section(
        "Sampling",
        option(
            "--clients-per-round N",
            COUNT,
            "For fedbuff, those at work.  [default: 10, or all if there are fewer]",
        ),
        option(
            "--sampler NAME",
            click.Choice(["uniform", "weighted", "poisson", "cyclic"]),
            "uniform, weighted (by size), poisson or cyclic.  [default: uniform; with noise "
            "poisson, or cyclic for --tree]",
        ),
        option("--dropout P", BELOW_ONE, "The chance that a chosen client takes no part.", 0.0),
        option(
            "--seed N",
            click.IntRange(0, 2**32 - 1),
            "Of everything random, but a private run's noise and cohorts.",
            0,
        ),
    ),
    section(
        "Stragglers and attackers",
        option(
            "--speed SPEC",
            str,
            "Each client's examples a second: a number, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA "
            "or choice:A,B,... The run then logs simulated time.",
        ),
        option("--bandwidth SPEC", str, "Its bytes a second, given in the same way."),
        option("--availability SPEC", str, "Its chance to be online in a round, likewise."),
        option("--client-epochs SPEC", str, "Its own number of epochs, likewise."),
        option("--deadline SECONDS", POSITIVE, "Give up the clients that take longer."),
        option(
            "--attack SPEC",
            str,
            "flip-labels, flip-updates, scale:FACTOR, little[:Z] (a little is enough), or your own "
            "module:function, which takes the fraction and the population and returns a "
            "learning.Attack.",
        ),
        option("--attackers FRACTION", Number(0, 1), "Of all the clients.  [default: 0.2]"),
    ),
    section(
        "Aggregation",
        option(
            "--aggregator SPEC",
            str,
            "mean, median, trimmed-mean:FRACTION, krum:N (byzantine clients), multi-krum:N,M (M "
            "selected), geometric-median or secure:BOUND.",
            "mean",
        ),
        option(
            "--clip NORM", str, "Scale updates down to a number, or to quantile:Q of their norms."
        ),
        option("--zero NORM", str, "Zero the updates above a number, or above twice quantile:Q."),
        option("--quantize BITS", click.IntRange(1, 16), "Round updates at random."),
        option("--rotate", bool, "Rotate them at random before that."),
        option("--top-k FRACTION", UP_TO_ONE, "Send the largest coordinates, with error feedback."),
    ),
    section(
        "Privacy",
        option(
            "--noise-multiplier Z",
            Number(0),
            "Add Gaussian noise of Z times --clip, which is 1 by default.",
        ),
        option("--epsilon E", POSITIVE, "Instead, find the noise that spends this in --rounds."),
        option("--delta D", POSITIVE, "[default: 1e-5, or less for over 10,000 clients]"),
        option(
            "--accountant",
            click.Choice(["rdp", "pld"], False),
            "pld is tighter, and slower.  [default: rdp]",
        ),
        option("--tree", bool, "Use the correlated noise of DP-FTRL."),
        option("--unnoised-metrics", bool, "Log the clients' metrics, outside the guarantee."),
        option(
            "--noise-seed N",
            click.IntRange(0, 2**32 - 1),
            "Repeat the noise and the cohorts, which are then no secret. Epsilon is then only "
            "simulated.",
        ),
        option(
            "--public-encoding",
            bool,
            "Take as public knowledge the categories, vocabulary and scales found in the data.",
        ),
        option(
            "--public-start", bool, "The run of --start-from saw none of the data to be protected."
        ),
    ),
    section(
        "Output and hardware",
        option("--out FOLDER", PATH, "[default: under runs/, named after the options]"),
        option("--eval-every N", COUNT, "Rounds between evaluations.", 1),
        option("--checkpoint-every N", COUNT, "In rounds.  [default: as often as costs about 3%]"),
        option("--per-client", bool, "Also write each client's test results, to clients.csv."),
        option("--tensorboard", bool, "Also write TensorBoard logs."),
        option("--quiet", bool, "Print only warnings and errors."),
        options.DEVICE,
        option("--deterministic", bool, "On a GPU, repeat bit for bit, at some cost in speed."),
        option(
            "--scheduler ADDRESS",
            str,
            "Run the clients on a Dask cluster, such as tcp://10.0.0.1:8786.",
        ),
        option(
            "--shares N",
            COUNT,
            "The tasks in a round on that cluster.  [default: 8 to 256, by the work]",
        ),
    ),
]


@functools.cache
def names_in(title: str) -> list[str]:
    params = click.command()(options.stacked(SECTIONS)(lambda: None)).params
    return [str(param.name) for param in params if getattr(param, "section", None) == title]
