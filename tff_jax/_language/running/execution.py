"""Creating contexts, and looking at how the current one runs a computation."""

from types import ModuleType
from typing import Any

from tff_jax._language import computations
from tff_jax._language.running import contexts, default_context
from tff_jax._support import checks
from tff_jax._support.aliases import Traced
from tff_jax_executor import api

CONNECT_SECONDS = 10


def create_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> contexts.LocalContext:
    """Makes a context that runs computations on this machine.

    Args:
        default_num_clients: The size of the cohort when no argument has a value for each client.
        devices: "cpu", "gpu", a `jax.Device`, or a list of devices to spread the cohort over. A
            name stands for all devices of that platform. The default is JAX's default device.
        engine: "compiled", or "reference" for the slow, plain interpreter.
        group_size: The most clients to vectorize together; 1 runs them in a loop. By default it
            is chosen for each stage.
        keep_on_device: Return `jax.Array`s and `ClientArray`s instead of NumPy values and lists.
        deterministic: On a GPU, give the same bits in every process, at some cost in speed. The
            CPU always does.

    Returns:
        The context, for a `with` statement.
    """
    runtime = api.Runtime(
        default_num_clients, devices, engine, group_size, keep_on_device, deterministic
    )
    return contexts.LocalContext(runtime)


def create_async_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> contexts.AsyncLocalContext:
    """Makes a context on this machine in which calling a computation gives an awaitable.

    A call copies its arguments at once, and its work runs off the event loop.

    Args:
        default_num_clients: The size of the cohort when no argument has a value for each client.
        devices: "cpu", "gpu", a `jax.Device`, or a list of devices to spread the cohort over. A
            name stands for all devices of that platform. The default is JAX's default device.
        engine: "compiled", or "reference" for the slow, plain interpreter.
        group_size: The most clients to vectorize together; 1 runs them in a loop. By default it
            is chosen for each stage.
        keep_on_device: Return `jax.Array`s and `ClientArray`s instead of NumPy values and lists.
        deterministic: On a GPU, give the same bits in every process, at some cost in speed. The
            CPU always does.

    Returns:
        The context, for a `with` statement.
    """
    runtime = api.Runtime(
        default_num_clients, devices, engine, group_size, keep_on_device, deterministic
    )
    return contexts.AsyncLocalContext(runtime)


def set_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> None:
    """Chooses how computations run in every thread that has entered no context.

    Args:
        default_num_clients: The size of the cohort when no argument has a value for each client.
        devices: "cpu", "gpu", a `jax.Device`, or a list of devices to spread the cohort over. A
            name stands for all devices of that platform. The default is JAX's default device.
        engine: "compiled", or "reference" for the slow, plain interpreter.
        group_size: The most clients to vectorize together; 1 runs them in a loop. By default it
            is chosen for each stage.
        keep_on_device: Return `jax.Array`s and `ClientArray`s instead of NumPy values and lists.
        deterministic: On a GPU, give the same bits in every process, at some cost in speed. The
            CPU always does.
    """
    runtime = api.Runtime(
        default_num_clients, devices, engine, group_size, keep_on_device, deterministic
    )
    default_context.choose(contexts.LocalContext(runtime))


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
    distributed = _distributed()
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise TypeError(f"Expected a synchronous distributed.Client(address), got {client!r}.")
    shares = None if shares is None else checks.integer("shares", shares)
    cluster = api.dask_workers(client, shares, checks.number("timeout", timeout))
    return contexts.LocalContext(api.Runtime(default_num_clients, workers=cluster))


def connect(address: str) -> Any:
    """Gives a `distributed.Client` of the Dask scheduler at `address`."""
    try:
        return _distributed().Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise ConnectionError(
            f"No Dask scheduler answered at {address} within {CONNECT_SECONDS} seconds. Check "
            "the address, and that `dask scheduler` runs there."
        ) from error


def _distributed() -> ModuleType:
    return checks.extra("distributed", "dask", "Running on a cluster")


def explain(computation: Traced) -> str:
    """Describes the stages that a computation runs in, and the bytes that pass between them.

    Args:
        computation: A computation with types. It is planned, but neither compiled nor run.

    Returns:
        Text, with a line or two for each stage, or the reason that it needs the reference engine.
    """
    return contexts.current_runtime().explain(computations.concrete(computation, "explain"))


def profile(computation: Traced, /, *args: Any, **kwargs: Any) -> str:
    """Calls a computation once, and describes how each stage ran and how long it took.

    A first call also traces and compiles, so profile a later one.

    Args:
        computation: What to call, in the current context.
        *args: Its arguments.
        **kwargs: Its arguments by name.

    Returns:
        Text, with a few lines for each stage.
    """
    return contexts.current_runtime().profile(*computations.bind(computation, args, kwargs))
