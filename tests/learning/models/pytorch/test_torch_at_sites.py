"""A site gets a program, and so needs no PyTorch."""

import os

import numpy as np
import pytest

from site_helpers import NAMES
from tff_jax import data, learning

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")


def test_a_module_trains_at_a_site_that_cant_import_pytorch(federation, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    federation.spawn("west", "--trust-server", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    federation.start("east", "north")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.GELU(), torch.nn.Linear(5, 2))
    model = learning.from_torch(module)
    with federation.server() as sites:
        train = data.load(sites, test_fraction=0).train
        algorithm = learning.fed_avg(model, train.batch_type(128), 0.5)
        result = learning.train(algorithm, train, 3, progress=False)

    # With one batch at each site, a round is a step on all the rows.
    rows = data.load(federation.data, label_column="outcome", test_fraction=0).train
    x, y = (torch.tensor(np.concatenate([rows[n][key] for n in NAMES])) for key in "xy")
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y.long()).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights, dict(module.state_dict()))
