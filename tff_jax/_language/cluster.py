"""The context that runs clients on a Dask cluster."""

from types import ModuleType
from typing import Any

from tff_jax._language import contexts
from tff_jax._support import checks
from tff_jax_executor import api

CONNECT_SECONDS = 10


def create_dask_execution_context(
    client: Any,
    default_num_clients: int = 0,
    *,
    shares: int | None = None,
    timeout: float = 30.0,
) -> contexts.LocalContext:
    """Makes a context that runs client stages on a Dask cluster. It needs the extra `dask`.

    Args:
        client: A `distributed.Client`.
        default_num_clients: The size of the cohort when no argument has a value for each client.
        shares: How many tasks a cohort is divided into. By default from 8 to 256, by its work. It
            never depends on the workers, so that they don't change the result.
        timeout: The seconds to wait with no worker, or with no answer from the scheduler.

    Returns:
        The context, for a `with` statement.
    """
    distributed = _library()
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise TypeError(f"Expected a synchronous distributed.Client(address), got {client!r}.")
    shares = None if shares is None else checks.integer("shares", shares)
    cluster = api.dask_workers(client, shares, checks.number("timeout", timeout))
    return contexts.LocalContext(api.Runtime(default_num_clients, workers=cluster))


def connect(address: str) -> Any:
    try:
        return _library().Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise ConnectionError(
            f"No Dask scheduler answered at {address} within {CONNECT_SECONDS} seconds. Check "
            "the address, and that `dask scheduler` runs there."
        ) from error


def _library() -> ModuleType:
    return checks.extra("distributed", "dask", "Running on a cluster")
