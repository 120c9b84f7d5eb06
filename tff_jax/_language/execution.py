"""Creating contexts, and looking at how the current one runs a computation."""

from typing import Any

from tff_jax._language import computations, contexts, default_context
from tff_jax_executor import api


def create_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> contexts.LocalContext:
    """Makes a context that runs computations on this machine. Use it in a `with` statement.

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
    return contexts.LocalContext(
        api.Runtime(default_num_clients, devices, engine, group_size, keep_on_device, deterministic)
    )


def create_async_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> contexts.AsyncLocalContext:
    """As `create_local_execution_context`, but calling a computation in it gives an awaitable."""
    return contexts.AsyncLocalContext(
        api.Runtime(default_num_clients, devices, engine, group_size, keep_on_device, deterministic)
    )


def set_local_execution_context(
    *,
    default_num_clients: int = 0,
    devices: api.DeviceSpec = None,
    engine: str = "compiled",
    group_size: int | None = None,
    keep_on_device: bool = False,
    deterministic: bool = False,
) -> None:
    """Makes a context as `create_local_execution_context` does the default of every thread."""
    options = api.Runtime(
        default_num_clients, devices, engine, group_size, keep_on_device, deterministic
    )
    default_context.choose(contexts.LocalContext(options))


def explain(computation: Any) -> str:
    """Describes the stages that `computation` runs in, and the bytes that pass between them."""
    return contexts.current_runtime().explain(computations.concrete(computation, "explain"))


def profile(computation: Any, /, *args: Any, **kwargs: Any) -> str:
    """Calls `computation` once, and describes how each stage ran and how long it took.

    A first call also traces and compiles, so profile a later one.
    """
    if isinstance(computation, computations.Computation | computations.Polymorphic):
        computation, argument = computation._bind(args, kwargs)
    else:
        type_spec = computations.concrete(computation, "profile").type_signature
        argument = api.pack(type_spec, args, kwargs)
    return contexts.current_runtime().profile(computation, argument)
