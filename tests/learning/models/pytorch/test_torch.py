"""PyTorch modules, against PyTorch's own training on unpadded batches."""

import copy

import numpy as np
import pytest

import tff_jax as tff
from helpers import assert_same, product_dtypes, run_python
from tff_jax import data, learning

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn = torch.nn
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(7, 2, 8, 8)).astype("f")
TOKENS = RNG.integers(0, 9, (7, 5))
LABELS = RNG.integers(0, 3, 7)


def cnn():
    return nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ),
        *(
            nn.Conv2d(4, 4, 3, padding="same", groups=2),
            nn.GroupNorm(2, 4),
            nn.GELU(),
            nn.InstanceNorm2d(4),
        ),
        *(
            nn.AvgPool2d(2, 1, 1),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d((2, 3)),
            nn.LeakyReLU(),
            nn.ELU(),
            nn.ReLU6(),
        ),
        *(nn.Flatten(), nn.Linear(24, 3), nn.LogSoftmax(1)),
    )


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, padding_idx=0)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.conv = nn.Conv1d(4, 4, 2)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.conv.bias.requires_grad_(False)

    def forward(self, x):
        hidden = self.attend(self.lstm(self.embed(x))[0])
        return self.head(self.conv(hidden.transpose(1, 2)).max(dim=2).values)


def train(module, x, **options):
    clients = data.from_arrays((x, LABELS))
    model = learning.from_torch(module, **options)
    built = learning.fed_avg(model, clients.batch_type(4), 0.1)
    return model, built, built.next(built.initialize(), clients.cohort([0], 4)).state


@pytest.mark.parametrize(("make", "x"), [(cnn, IMAGES), (Text, TOKENS)])
def test_training_and_evaluation_match_pytorch(make, x):
    torch.manual_seed(0)
    module = make()
    model, _, state = train(module, x)
    inputs = torch.tensor(x)
    labels = torch.tensor(LABELS)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for rows in slice(0, 4), slice(4, 7):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    torch.testing.assert_close(
        model.weights(state), dict(module.state_dict()), atol=2e-5, rtol=1e-4
    )
    copy.deepcopy(module).load_state_dict(model.weights(state))
    expected = nn.functional.cross_entropy(module.eval()(inputs), labels).item()
    assert learning.evaluate(model, state, (x, LABELS))["loss"] == pytest.approx(expected, 1e-4)


def test_a_module_that_ends_in_a_sigmoid_is_measured_by_its_probabilities():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid(), nn.Flatten(0))
    y = LABELS % 2
    x = TOKENS.astype("f") - 4
    chances = module(torch.tensor(x))
    model = learning.from_torch(module, loss=lambda p, y: (p - y) ** 2, metrics="perplexity")
    expected = nn.BCELoss()(chances, torch.tensor(y.astype("f"))).exp().item()
    assert learning.evaluate(model, None, (x, y))["perplexity"] == pytest.approx(expected, 1e-5)


def test_class_weights_ignored_labels_and_a_frozen_norm_match_pytorch():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    module[1].requires_grad_(False)
    x = TOKENS.astype("f")
    y = np.array([0, 1, -100, 2, 2, -100, 1])
    weights = [0.5, 4.0, 2.0]
    clients = data.from_arrays((x, y))
    model = learning.from_torch(module, class_weights=weights)
    built = learning.fed_avg(model, clients.batch_type(4), 0.1)
    state = built.next(built.initialize(), clients.cohort([0], 4)).state
    module[1].eval()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for rows in slice(0, 4), slice(4, 7):
        optimizer.zero_grad()
        loss = nn.CrossEntropyLoss(torch.tensor(weights))
        loss(module(torch.tensor(x[rows])), torch.tensor(y[rows])).backward()
        optimizer.step()
    torch.testing.assert_close(model.weights(state), dict(module.state_dict()))


@pytest.mark.parametrize(("make", "x"), [(cnn, IMAGES), (Text, TOKENS)])
def test_mixed_precision_takes_nearly_the_same_step(make, x):
    torch.manual_seed(0)
    module = make()
    model, built, state = train(module, x, compute_dtype=torch.bfloat16)
    plain_model, _, plain_state = train(module, x)
    assert product_dtypes(built.next) == {"bf16"}
    start, narrow, wide = (
        torch.cat([weights[name].flatten() for name, _ in module.named_parameters()])
        for weights in (module.state_dict(), model.weights(state), plain_model.weights(plain_state))
    )
    assert narrow.dtype == torch.float32
    assert 0 < (narrow - wide).norm() < 0.2 * (wide - start).norm()


def test_a_saved_round_with_dropout_runs_without_pytorch(tmp_path):
    module = nn.Sequential(nn.Dropout2d(), nn.Flatten(), nn.Dropout(), nn.Linear(128, 3))
    _, built, state = train(module, IMAGES)
    tff.save(built.initialize, tmp_path / "initialize")
    tff.save(built.next, tmp_path / "next")
    np.savez(tmp_path / "data.npz", x=IMAGES, y=LABELS)
    code = """
        import sys
        sys.modules["torch"] = None
        import tff_jax as tff
        cohort = tff.data.read("data.npz").cohort([0], 4)
        result = tff.load("next")(tff.load("initialize")(), cohort, [(((), (), ()), (), ())])
        print(result["state"]["weights"]["params"]["3.bias"].tolist())
    """
    assert run_python(code, cwd=tmp_path) == str(state.weights.params["3.bias"].tolist())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 4, 3, 2, 1)
        self.up = nn.ConvTranspose2d(4, 2, 2, 2)
        self.wider = nn.Upsample(scale_factor=2, mode="bilinear")
        self.last = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        inner = self.down(x).relu()
        return self.last(torch.cat([x, self.up(inner), self.wider(inner)], 1))


def test_a_u_net_has_its_classes_in_the_second_axis():
    torch.manual_seed(0)
    module = UNet()
    y = RNG.integers(0, 3, (7, 8, 8))
    y[:, 0] = -100
    clients = data.from_arrays((IMAGES, y))
    model = learning.from_torch(module)
    result = learning.train(learning.fed_avg(model, clients.batch_type(8), 0.1), clients, 1)
    logits = module(torch.tensor(IMAGES))
    nn.functional.cross_entropy(logits, torch.tensor(y)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(result.weights, dict(module.state_dict()))
    accuracy = (logits.argmax(1).numpy() == y)[:, 1:].mean()
    assert result.metrics[0]["train_accuracy"] == pytest.approx(accuracy)


def test_a_large_dropout_draws_as_a_small_one(monkeypatch):
    module = nn.Sequential(nn.Flatten(), nn.Linear(128, 40), nn.Dropout(), nn.Linear(40, 3))
    expected = train(module, IMAGES)[2]
    monkeypatch.setattr("tff_jax.learning.models.pytorch.layers._LARGE_MASK", 0)
    assert_same(train(module, IMAGES)[2], expected)


def test_an_unsupported_layer_is_named():
    class Median(nn.Module):
        def forward(self, x):
            return x.median(1).values

    module = nn.Sequential(nn.Conv2d(2, 3, 1), Median(), nn.Flatten(), nn.Linear(64, 3))
    with pytest.raises(NotImplementedError, match=r"PyTorch's median.*'1' \(Median\)"):
        train(module, IMAGES)
