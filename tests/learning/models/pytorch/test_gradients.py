"""A module's own say in its gradients is followed, or refused."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from torch_steps import assert_same_step, by_a_round  # noqa: E402

nn = torch.nn
RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(4, 4)))
STEPS = np.float32(RNG.normal(size=(3, 5, 4)))
Y = [0, 2, 1]


class Between(nn.Module):
    """Each function is between dense layers of its own."""

    def __init__(self, *functions):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.ModuleList(nn.Linear(4, 4) for _ in functions)
        self.functions = functions
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        return self.last(sum(f(layer(x)) for f, layer in zip(self.functions, self.first)))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Binarized(torch.autograd.Function):
    """With two results, and its context set apart."""

    @staticmethod
    def forward(x, scale):
        return x.sign() * scale, x.argmax(1)

    @staticmethod
    def setup_context(context, inputs, _):
        context.save_for_backward(inputs[0])

    @staticmethod
    def backward(context, gradient, _):
        return gradient * (context.saved_tensors[0].abs() < 0.5), 3 * gradient


class ByItsData(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient if gradient.sum() > 0 else -gradient


def gated(h):
    with torch.no_grad():
        gate = h.sigmoid()
        with torch.enable_grad():
            inner = h.tanh()
    return h * gate + inner


@torch.no_grad()
def decorated(h):
    return h.cos()


def assigned(h):
    h = h.clone()
    h[:, 1] = h[:, 0].detach() * 2
    h[:, 2:] *= h[:, :2].clone()
    return h


def test_stopped_gradients():
    module = Between(
        lambda h: h * h.detach(),
        lambda h: h * h.data,
        lambda h: h + (h.sign() - h).detach(),
        lambda h: h * decorated(h),
        gated,
        assigned,
    )
    assert_same_step(module, X, np.arange(4) % 3)


@pytest.mark.filterwarnings("ignore:.*torch.utils.checkpoint")
def test_a_functions_own_backward_pass():
    bound = Reversal.apply
    module = Between(
        lambda h: bound(h, 0.5),
        lambda h: Reversal.apply(Reversal.apply(h, 2).tanh(), 3),
        lambda h: Binarized.apply(h, h.cos())[0],
        lambda h: checkpoint(gated, h, use_reentrant=False),
        lambda h: checkpoint(torch.tanh, h, use_reentrant=True),
    )
    assert_same_step(module, X, np.arange(4) % 3)


def hooked(h):
    h.register_hook(torch.neg)
    return h


def hidden(h):
    with torch.no_grad():
        h.mul_(2)
    return h


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (hooked, "a backward hook"),
        (hidden, "in place under no_grad"),
        (lambda h: h + h.data.clamp_(0, 1), "through detach"),
        (lambda h: h.detach_(), r"detach_\(\)"),
        (ByItsData.apply, "ByItsData, which can't be traced"),
    ],
)
def test_what_is_refused(function, cause):
    with pytest.raises(NotImplementedError, match=f"PyTorch's gradients for .*{cause}"):
        by_a_round(Between(function), X, np.arange(4) % 3)


def test_a_hook_on_a_layer_or_a_weight_is_refused():
    first = Between(torch.tanh)
    second = Between(torch.tanh)
    first.last.register_full_backward_hook(lambda *_: None)
    second.last.bias.register_hook(torch.neg)
    for module, name in (first, "last"), (second, "last.bias"):
        with pytest.raises(NotImplementedError, match=f"'{name}', which has a backward hook"):
            by_a_round(module, X, np.arange(4) % 3)


class Sequence(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.call(self.layer, x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_between_recurrent_layers(kind):
    torch.manual_seed(0)
    layers = kind(4, 2, num_layers=2, dropout=1.0, batch_first=True, bidirectional=True)
    module = Sequence(layers, lambda layer, x: layer(x)[0][:, -1])
    assert_same_step(module, STEPS[:, :2], np.array(Y))


@pytest.mark.parametrize(
    "call",
    [
        lambda norm, x: norm(x.transpose(0, 1).reshape(-1, 4))[-len(x) :],
        lambda norm, x: norm(x.permute(1, 2, 0))[-1].T,
        lambda norm, x: norm(torch.cat([x, x.tanh()]).flatten(0, 1))[: 5 * len(x) : 5],
        lambda norm, x: norm((x - x.mean(0))[:, 0] / x.std((0, 1))) * x[:, 1],
    ],
    ids=["flattened", "last", "stacked", "by hand"],
)
def test_statistics_leave_out_padding_wherever_the_examples_lie(call):
    torch.manual_seed(0)
    assert_same_step(Sequence(nn.BatchNorm1d(4), call), STEPS, np.array(Y), padding=2)


def test_a_layer_that_mixes_examples_is_warned_of():
    attention = nn.MultiheadAttention(4, 1)  # Its first axis is time.
    module = Sequence(attention, lambda layer, x: layer(x, x, x)[0][:, 0])
    with pytest.warns(UserWarning, match=r"'layer' \(MultiheadAttention\) adds up a batch's"):
        by_a_round(module, STEPS, np.array(Y))
