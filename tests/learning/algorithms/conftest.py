import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture(scope="module")
def shared_executables(tmp_path_factory):
    """Turns on JAX's cache of executables, in a folder that lasts for this process's tests.

    Algorithms that differ only at the server have the same program at the clients, and it is then
    compiled once.
    """
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "executables"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    before = {name: jax.config.values[name] for name in settings}
    configure(settings)
    yield
    configure(before)
