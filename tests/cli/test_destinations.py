"""No --out replaces an input, a run's own file, a pipe or a device."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import tff_jax as tff
from tff_jax import learning
from tff_jax._cli import main

ROWS = "age,label\n" + "".join(
    f"{20 + n * n % 37},{'well' if n < 20 else 'ill'}\n" for n in range(40)
)
RUN = "sweep/default/seed-0"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    (folder / "clinics").mkdir()
    for name in "t.csv", "clinics/east.csv", "clinics/west.csv":
        (folder / name).write_text(ROWS)
    options = "--model linear --clients 2 --lr 0.1 --rounds 1 --per-client --quiet".split()
    places = ["--data", str(folder / "t.csv"), "--out", str(folder / "sweep")]
    assert main(["sweep", *options, *places]) == 0
    tff.save(tff.jax_computation(lambda x: x * x, np.int32), folder / "square.tffjax")
    (folder / "in.json").write_text("7")
    return folder


@pytest.fixture(autouse=True)
def files(made, cli):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"predict {RUN} t.csv",
        f"evaluate {RUN} t.csv",
        "run square.tffjax in.json",
        "export square.tffjax",
        "plot sweep",
    ],
)
def test_no_file_of_a_run_or_a_sweep_is_replaced(cli, command):
    before = contents()
    own = [path for path in before if path.parts[0] == "sweep"]
    assert len(own) > 10
    for number, path in enumerate(own):
        Path(f"link-{number}.png").symlink_to(path)
        assert "belongs to the" in cli(f"{command} --out {path}", 2)
        assert "belongs to the" in cli(f"{command} --out link-{number}.png", 2)
    assert before.items() <= contents().items()


@pytest.mark.parametrize(
    "line",
    [
        f"predict {RUN} t.csv --out clinics/../t.csv",
        f"predict {RUN} t.csv --out soft.csv",
        f"predict {RUN} soft.csv --out t.csv",
        f"predict {RUN} t.csv --out hard.csv",
        f"predict {RUN} clinics --out clinics/east.csv",
        f"predict {RUN} clinics --out t.csv",
        f"predict {RUN} t.csv --model own.py:make --out own.py",
        f"evaluate {RUN} clinics --out clinics/west.csv",
        f"evaluate {RUN} t.csv --model own:make --out own.py",
        f"evaluate {RUN} t.csv --out moved.safetensors",
        "run square.tffjax in.json --out in.json",
        "run square.tffjax in.json --out square.tffjax",
        "export square.tffjax --out square.tffjax",
        "plot copy.png --out copy.png",
    ],
)
def test_no_input_is_replaced(cli, line):
    Path("soft.csv").symlink_to("t.csv")
    Path("hard.csv").hardlink_to("t.csv")
    Path("clinics/north.csv").symlink_to("../t.csv")
    Path("own.py").write_text("make = None\n")
    weights = Path(RUN, "weights.safetensors")
    weights.symlink_to(weights.rename("moved.safetensors").absolute())
    shutil.copy(f"{RUN}/metrics.csv", "copy.png")
    before = contents()
    assert "would overwrite the input" in cli(line, 2)
    assert contents() == before


def test_a_result_replaces_an_earlier_one_even_in_a_runs_folder(cli):
    Path("config.json").write_text('{"of": "another program"}')
    for _ in range(2):
        learning.predict(RUN, "clinics", f"{RUN}/predictions.csv")
        cli(f"evaluate {RUN} t.csv --out metrics.csv")
    assert len(Path(RUN, "predictions.csv").read_text().splitlines()) == 81


def test_a_pipe_is_written_into_if_anything_reads_it(cli):
    os.mkfifo("pipe")
    assert "nothing reads" in cli("run square.tffjax in.json --out pipe", 1)
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    cli("run square.tffjax in.json --out pipe")
    assert os.read(reader, 100) == b"49"
    os.close(reader)
    assert Path("pipe").is_fifo()


def test_a_device_stays_one(cli):
    reader, terminal = os.openpty()
    cli(f"run square.tffjax in.json --out {os.ttyname(terminal)}")
    assert os.read(reader, 100) == b"49"
    assert stat.S_ISCHR(os.stat(os.ttyname(terminal)).st_mode)
    os.close(reader)
    os.close(terminal)


def test_a_stream_that_goes_to_a_file_is_added_to(cli):
    Path("log").write_text("before ")
    with open("log", "a") as log:
        cli(f"run square.tffjax in.json --out /dev/fd/{log.fileno()}")
    assert Path("log").read_text() == "before 49"


@pytest.mark.parametrize("name", ["clients.csv", "task.json", "curves.png"])
@pytest.mark.usefixtures("shared_rounds")
def test_a_new_run_spares_what_is_in_its_folder(cli, name):
    Path("clinics", name).write_text(ROWS)
    text = cli("train --data t.csv --model linear --lr 0.1 --rounds 1 --out clinics", 1)
    assert f"has {name}" in text
    assert Path("clinics", name).read_text() == ROWS
