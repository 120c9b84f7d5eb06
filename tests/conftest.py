import hypothesis
import jax
import pytest

import tff_jax as tff

# Several devices, for the tests that spread a cohort. The default is still the first alone.
jax.config.update("jax_num_cpu_devices", 3)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFF_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["compiled", "reference"])
def engine(request):
    """Runs the test once on each engine."""
    with tff.create_local_execution_context(engine=request.param):
        yield request.param
