"""Ways to combine clients' values at the server. They nest, and work in any federated computation.

For example, `zeroing(100.0, clipping(quantile(0.8), quantization(8)))`. However they are nested,
a value is sparsified, quantized, zeroed, clipped and combined, in that order.
"""

from tff_jax._support import missing as _missing
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, sum
from tff_jax.aggregators._clipping import clipping, quantile, zeroing
from tff_jax.aggregators._compression import quantization, top_k
from tff_jax.aggregators._mean import mean
from tff_jax.aggregators._privacy.accounting import epsilon, noise_for_epsilon
from tff_jax.aggregators._privacy.gaussian import gaussian
from tff_jax.aggregators._privacy.private_mean import private_mean
from tff_jax.aggregators._privacy.tree import tree_aggregation
from tff_jax.aggregators._robust import geometric_median, krum, median, trimmed_mean
from tff_jax.aggregators._secure import secure_sum

__all__ = [
    "Aggregated", "Aggregator", "Contributions", "clipping", "epsilon", "gaussian",
    "geometric_median", "krum", "mean", "median", "noise_for_epsilon", "private_mean", "quantile",
    "quantization", "secure_sum", "sum", "top_k", "tree_aggregation", "trimmed_mean", "zeroing",
]  # fmt: skip
__getattr__ = _missing.refusing(__name__)
