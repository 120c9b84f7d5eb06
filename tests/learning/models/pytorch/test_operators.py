"""Each operator's values and gradients against PyTorch's, also at zeros, ties and large inputs."""

import jax
import numpy as np
import pytest

from tff_jax.learning.models.model import Call

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
SHAPE = (2, 2, 4, 6, 6)  # Of `x` and `y` together.
POINTS = {
    "ordinary": RNG.normal(size=SHAPE),
    "zeros": np.zeros(SHAPE),
    "ties": RNG.choice([-3, -1, -0.5, 0, 0, 0.5, 1, 3, 6], SHAPE),
    "large": RNG.normal(size=SHAPE) * 100,
}
PLACES = torch.tensor(RNG.integers(0, 4, (2, 3, 6, 6)))

# Each is an expression in x, y and `places`. A bare name is that function of x.
FAMILIES = {
    "unary": """abs acos asin asinh atan ceil cos erf erfc exp2 floor neg round sigmoid sign sin
        sinc tan tanh trunc; acosh(x.abs() + 2); atanh(x.tanh() / 2); cosh(x / 10); sinh(x / 10);
        exp(x / 10); expm1(x / 10); log(x * x + 1); log2(x * x + 1); log10(x * x + 1);
        log1p(x * x); sqrt(x * x + 1); rsqrt(x * x + 1); reciprocal(x * x + 1); x ** 3;
        2 ** x.tanh(); logit(x, 0.01); x.clamp(0, 1); x.clamp(min=0); x.clamp(max=0);
        x * x.detach(); x.view(int32) & 1; isnan(x / x); isinf(1 / x); nan_to_num(x)""",
    "activations": """F.relu F.relu6 F.elu F.selu F.celu F.gelu F.silu F.mish F.softplus F.softsign
        F.softshrink F.hardshrink F.hardtanh F.hardswish F.hardsigmoid F.logsigmoid F.leaky_relu
        F.tanhshrink F.glu; F.gelu(x, approximate='tanh'); F.softplus(x, 2, 5);
        F.prelu(x, y[0, :, 0, 0]); F.threshold(x, 0.5, -1); x.softmax(1); x.log_softmax(-1)""",
    "binary": """add(x, y, alpha=2); sub(x, y, alpha=3); x * y; x / (y * y + 1); maximum(x, y);
        minimum(x, y); atan2(x, y + 0.25); logaddexp(x, y); xlogy(x, y * y + 1); x.clamp(-y.abs(),
        y.abs()); (x.abs() + 1) ** y.sin(); lerp(x, y, 0.25); where(x > y, x, y); x % 1.5;
        fmod(x, 1.5); div(x.detach(), 0.5, rounding_mode='floor'); div(x, 0.5,
        rounding_mode='trunc'); (places - 2**26) // 3 + 2**24; (places - 2) % 3; div(places - 3, 2,
        rounding_mode='trunc'); (x >= y) & (x != 0) | ~(x <= y) ^ (x == 1) ^ (x < 0);
        logical_and(x, y); logical_or(x, y); logical_xor(x, y); logical_not(x); x @ y;
        x[0, 0] @ y[0, 0]; addmm(y[0, 0, 0], x[0, 0], y[1, 1], beta=2, alpha=3)""",
    "reductions": """x.sum((1, 3)); x.mean(1, keepdim=True); x.tanh().prod(-1); x.amax((2, 3));
        x.amin(1); x.max(); x.min(); x.max(1); x.min(-1); x.argmax(1); x.argmin(); x.var(1);
        x.std(-1); x.std(1, unbiased=False); var_mean(x, 2); std_mean(x, 2); x.norm();
        x.norm(1, 1); x.norm(float('inf'), 2); F.normalize(x, eps=0.5); x.logsumexp(1);
        F.cosine_similarity(x, y, eps=0.5); x.cumsum(2); x.tanh().cumprod(1); (x > 0).any(1);
        (x > 0).all()""",
    "indexing": """x.gather(1, places); x.scatter_add(1, places, y[:, :3]); x[:, 1::2, -1];
        x.scatter(1, places[:, :1], y[:, :1]); x.scatter(1, places, 2.0); x[:, places[0, 0, 0]];
        x[[1, 0], :, [2, 2]];
        x.index_select(2, places[0, 0, 0]); x.index_add(1, places[0, 0, 0, :4], y);
        x.masked_fill(y > 0, 2); F.embedding(places, x[0, :, 0], 1); x.sort(dim=1, stable=True);
        x.sort(dim=-1, stable=True, descending=True); (x + arange(6) / 64).topk(2);
        cat([x, y], 1); stack([x, y], -1); x.split([1, 3], 1); x.flip(1, 2); x.roll(1, 2);
        x.permute(2, 0, 3, 1).flatten(1); x.repeat(2, 1, 1, 2); x[:, :1].expand(3, 2, 4, 6, 6);
        x[:1].squeeze(0); x.diagonal(1, 2, 3); x.tril(); x.unfold(3, 3, 2); F.unfold(x, 2);
        x.as_strided((3, 4), (2, 5)); x.slice_scatter(y[:, :2], 1, 1, 3); x.clone().copy_(y[0]);
        F.pad(x, (1, -2, 0, 3), value=1); F.pad(x, (2, 1, 1, 0), 'reflect'); F.pixel_shuffle(x, 2);
        F.pad(x, (2, 1, 1, 0), 'replicate'); F.pad(x, (2, 1, 1, 0), 'circular')""",
    "layers": """F.conv2d(x, y[:, :2, :3, :2], y[0, :2, 0, 0], 2, (1, 2), (1, 2), 2);
        F.conv1d(x[0], y[0, :, :, :3]); F.conv3d(x[:, None], y[:, None, :2, :2, :2], padding=1);
        F.conv_transpose2d(x, y.transpose(0, 1)[..., :3, :2], None, 2, 1, (1, 0), 2, (1, 2));
        F.conv_transpose1d(x[0, :, :2], y[..., 0, :3], y[0, :, 0, 0], 3); F.max_pool2d(x, 2);
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool2d(x, 2, 1, 0, 2, return_indices=True);
        F.max_pool1d(x[0], 3); F.max_pool3d(x, 2); F.avg_pool2d(x, 3, 2, 1, True, False);
        F.avg_pool3d(x, 2); F.adaptive_avg_pool2d(x, (4, 5)); F.adaptive_avg_pool3d(x, (3, 4, 5));
        F.adaptive_max_pool2d(x, (4, 5)); F.adaptive_max_pool3d(x, (3, 4, 5));
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2); F.layer_norm(x, (6, 6),
        y[0, 0], y[0, 1]); F.rms_norm(x, (6,), y[0, 0, 0], 1e-3); F.group_norm(x, 2, y[0, :, 0, 0]);
        F.instance_norm(x); F.batch_norm(x, None, None, y[0, :, 0, 0], y[1, :, 0, 0], True);
        F.batch_norm(x, y[0, :, 0, 0].detach(), y[1, :, 0, 0].detach() ** 2 + 1);
        F.scaled_dot_product_attention(x.tanh(), y.tanh(), x, is_causal=True);
        F.scaled_dot_product_attention(x.tanh(), y.tanh(), x, y > 0.75)""",
    "resizing": """F.interpolate(x, scale_factor=2); F.interpolate(x, (4, 9)); F.interpolate(x[0],
        7); F.interpolate(x[None], 5); F.interpolate(x, (7, 5), mode='nearest-exact');
        F.interpolate(x[0], 7, mode='nearest-exact'); F.interpolate(x[None], 5,
        mode='nearest-exact'); F.interpolate(x[0], 9, mode='linear'); F.interpolate(x,
        scale_factor=1.7, mode='bilinear'); F.interpolate(x, 9, mode='bilinear',
        align_corners=True); F.interpolate(x[None], 5, mode='trilinear'); F.interpolate(x, 8,
        mode='bicubic'); F.interpolate(x, 4, mode='bilinear', antialias=True); F.interpolate(x, 4,
        mode='bicubic', antialias=True); F.interpolate(x, 4, mode='area')""",
}


def expressions(family):
    for text in FAMILIES[family].split(";"):
        is_bare = not set(text) & set("([%*@")
        yield from (f"{x}(x)" for x in text.split()) if is_bare else [" ".join(text.split())]


class Each(torch.nn.Module):
    """Gives each expression inputs of its own, so that it has gradients of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", PLACES)

    def forward(self, **pairs):
        names = {**vars(torch), "float": float, "F": F, "places": self.places}
        results = {text: eval(text, names | {"x": x, "y": y}) for text, (x, y) in pairs.items()}
        return {text: [x] if torch.is_tensor(x) else list(x) for text, x in results.items()}


def weighted_sum(results, convert):
    floats = (x for x in jax.tree.leaves(results) if "float" in str(x.dtype))
    weights = np.cos(np.arange(10_000, dtype="f"))
    return sum((x.ravel() * convert(weights[: len(x.ravel())])).sum() for x in floats)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family):
    from tff_jax.learning.models.pytorch import graph, tracing

    module = Each()
    texts = list(expressions(family))
    leaves, structure = jax.tree.flatten(dict.fromkeys(texts, jax.ShapeDtypeStruct(SHAPE, "f")))
    traced = tracing.trace(module, True, frozenset(), tuple(leaves), structure)

    def ours(pairs):
        call = Call(pairs, np.ones(1, bool), jax.random.key(0), True, frozenset())
        results, _ = graph.interpret(traced, {"places": jax.numpy.asarray(PLACES.numpy())}, call)
        return weighted_sum(results, np.asarray), results

    differentiated = jax.jit(jax.grad(ours, has_aux=True))
    wrong = []
    for point, pair in POINTS.items():
        gradients, results = differentiated(dict.fromkeys(texts, np.float32(pair)))
        tensors = {text: torch.tensor(np.float32(pair), requires_grad=True) for text in texts}
        expected = module(**tensors)
        weighted_sum(expected, torch.tensor).backward()
        for text, own in tensors.items():
            wanted = [torch.zeros(SHAPE) if own.grad is None else own.grad, *expected[text]]
            for place, got in enumerate([gradients[text], *results[text]]):
                want = wanted[place].detach().double().numpy()
                scale = np.nan_to_num(np.abs(want), posinf=0).max()
                is_near = np.isclose(got, want, 1e-4, 1e-6 + 1e-5 * scale) | np.isnan(want)
                if got.shape != want.shape or not is_near.all():
                    wrong.append((text, point, "value" if place else "gradient"))
    assert not wrong, "\n".join(map(str, wrong))
