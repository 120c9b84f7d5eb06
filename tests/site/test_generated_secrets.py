"""Secrets planted in generated tables reach neither the server nor another site.

It looks at every frame in both directions, at each total once its masks are off, at what the server
reads from those, and at all that anyone stores or prints.
"""

import contextlib
import csv
import hashlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from helpers import assert_same
from learning_helpers import without_plots
from site_helpers import Federation, patients, recording, weights
from tff_jax._cli import main
from tff_jax.data.tasks.at_sites import seals, sketches
from tff_jax_executor.workers.sites import collection
from tff_jax_proto.sites import circles

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("default::UserWarning")]


def generated(rng):
    """Each site's table, and its secrets: texts, and numbers that stand alone in their columns."""
    tables, secrets = {}, {}
    person = rng.choice(["patient_id", "name", "Subject No"])

    def word(kind):
        return f"{kind}-{rng.bytes(6).hex()}"

    shared = word("at-every-site")  # Many rows at each site have it, but only four people.
    for site in ["east", "north", "west", "south"][: rng.integers(3, 5)]:
        visits, people = int(rng.integers(1, 7)), int(rng.integers(30, 50))
        count = 3 if site == "south" else visits * people
        table = patients(count, int(rng.integers(3)))
        names = [word("name") for _ in range(count)]
        local, rare, label = word("only-here"), word("rare"), word("label")
        lone, outlier = rng.uniform(1e4, 1e5, 2).round(1).tolist()
        table[person] = [names[row // visits] for row in range(count)]
        table["address"] = [f"{names[row // visits]} Road" for row in range(count)]
        table["smoker"][: 4 * visits] = [shared] * min(4 * visits, count)
        table["ward"] = [local if row % 2 else "general" for row in range(count)]
        table["ward"][0] = rare
        table["outcome"][-1] = label
        for other in "east", "north", "west", "south":
            table[f"test at {other}"] = [lone * (other == site) or ""] + [""] * (count - 1)
        table["dose"] = [0] * count
        table["dose"][1] = outlier * (site == "east")
        tables[site] = table
        secrets[site] = [*names[:people], shared, local, rare, label, lone, outlier]
    return tables, secrets


def forms(secret):
    """As text, in its folded form, as the usual hashes of that, and as binary numbers."""
    text = str(secret).encode()
    yield text
    for name in "md5", "sha1", "sha256", "blake2b":
        digest = hashlib.new(name, text).digest()[:8]
        yield from (digest, digest.hex().encode())
    if isinstance(secret, float):
        yield np.float64(secret).tobytes()


def found_in(content, sought):
    """Returns the sought bytes that are in a content of many megabytes.

    One pass over the content rules out nearly all of them, by their first four bytes.
    """
    beginnings = np.frombuffer(b"".join(each[:4].ljust(4) for each in sought), "<u4")
    windows = np.ndarray(len(content) - 3, "<u4", content, strides=[1])
    buckets = 1_000_003
    is_wanted = np.zeros(buckets, bool)
    is_wanted[beginnings % buckets] = True
    are_present = np.isin(beginnings, windows[is_wanted[windows % buckets]])
    candidates = [each for each, is_there in zip(sought, are_present) if is_there or len(each) < 4]
    return [each for each in candidates if each in content]


@contextlib.contextmanager
def all_that_the_server_reads():
    """Gives its bytes, and the numbers that are written in digits."""
    found, numbers = [], []

    def noting(module, name, note):
        original = getattr(module, name)

        def noted(*args):
            result = original(*args)
            result = list(result) if name == "opened" and module is seals else result
            if result is not None:
                note(result)
            return result

        return mock.patch.object(module, name, noted)

    with (
        noting(collection, "attempt", lambda x: found.extend(v.tobytes() for v in x[0].values())),
        noting(circles, "opened", lambda x: found.append(x.tobytes())),
        noting(sketches, "union", found.extend),
        noting(seals, "opened", lambda texts: found.extend(map(str.encode, texts))),
        noting(sketches, "number", numbers.append),
    ):
        yield found, numbers


@pytest.fixture(autouse=True)
def no_plots():
    with without_plots():
        yield


def stored(folder):
    return [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]


@pytest.mark.seeds(3)
def test_generated_secrets_stay_at_their_sites(tmp_path, capsys, seed):
    tables, secrets = generated(np.random.default_rng(seed))
    train = "train --model linear --rounds 2 --metric roc_auc".split()
    with (
        Federation(tmp_path, tables) as federation,
        recording("receive") as received,
        recording("send") as sent,
        all_that_the_server_reads() as (read, numbers),
    ):
        federation.start()
        assert main([*train, f"--kit={federation.kits}/server", f"--out={tmp_path}/run"]) == 0
    at_server = [*read, *stored(tmp_path / "run"), *stored(federation.kits / "server")]
    at_server += [frame for frames in received.values() for frame in frames]
    at_server.append("".join(capsys.readouterr()).encode())
    assert b"general" in b"".join(read)  # So this is where a text would be found.
    sought = {site: [x for each in own for x in forms(each)] for site, own in secrets.items()}
    all_sought = [form for own in sought.values() for form in own]
    assert found_in(b"\xff".join(all_sought), all_sought) == all_sought  # The search works.
    assert found_in(b"".join(at_server), all_sought) == []
    for site, own in secrets.items():
        at_site = [*sent[site], *stored(federation.kits / site), federation.told(site).encode()]
        of_others = [form for other in tables if other != site for form in sought[other]]
        assert found_in(b"".join(at_site), of_others) == []
        assert not [x for x in numbers for lone in own[-2:] if abs(x - lone) < 0.01]

    inputs = json.loads((tmp_path / "run/task.json").read_text())["inputs"]
    assert [entry["column"] for entry in inputs] == ["age", "pressure", "smoker", "ward"]
    simulation = f"--data {federation.data} --label-column outcome --min-people 5".split()
    assert main([*train, *simulation, f"--out={tmp_path}/simulated"]) == 0
    assert_same(weights(tmp_path / "run"), weights(tmp_path / "simulated"), 0, 1e-6)
    with open(tmp_path / "run/metrics.csv") as file:
        first, second = (float(row["train_loss"]) for row in csv.DictReader(file))
    assert second < first
