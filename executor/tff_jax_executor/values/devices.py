"""Turns the `devices` that a user names into JAX devices, and says how to compile for one."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

Device = Any  # `jax.Device` is not usable in annotations.
DeviceSpec = str | Device | Sequence[str | Device] | None


def resolve(spec: DeviceSpec) -> tuple[Device, ...]:
    """Returns the devices that `spec` names.

    A platform's name stands for all its devices, and `None` for JAX's default device.
    """
    if spec is None:
        default = jax.config.jax_default_device
        return resolve(default)[:1] if default else (jax.local_devices()[0],)
    if isinstance(spec, jax.Device):
        return (spec,)
    if isinstance(spec, str):
        try:
            return tuple(jax.local_devices(backend=spec))
        except RuntimeError as error:
            raise ValueError(
                f"JAX finds no {spec!r} device; its default here is {jax.default_backend()!r}. "
                "Pass 'cpu', 'gpu' or a jax.Device. A GPU needs JAX's CUDA plugin: "
                "pip install 'jax[cuda13]'."
            ) from error
    if not isinstance(spec, Sequence) or not spec:
        raise TypeError(f"Expected 'cpu', 'gpu', a jax.Device or a list of them, got {spec!r}.")
    found = tuple(dict.fromkeys(device for item in spec for device in resolve(item)))
    if len({device.platform for device in found}) > 1:
        raise ValueError(f"The devices must all be of one platform, got {list(found)}.")
    return found


class Target(NamedTuple):
    """A device, with all that decides what is compiled for it."""

    device: Device
    platform: str  # "cpu", "cuda" or "rocm": the name under which modules are lowered.
    memory: int = 0  # The bytes that JAX may use, on an accelerator.
    deterministic: bool = False
    # Whether privacy noise comes from the operating system, as it does at the server of real sites.
    has_secret_noise: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    def jit(
        self, function: Callable[..., Any], options: dict[str, Any] | None = None, **kwargs: Any
    ) -> Any:
        """Calls `jax.jit` for this device, with XLA's compiler `options`."""
        if self.deterministic and not self.is_cpu:  # This rules out atomic sums and autotuning.
            options = {**(options or {}), "xla_gpu_deterministic_ops": True}
        here = jax.sharding.make_single_device_sharding(self.device)
        return jax.jit(
            function, compiler_options=options, in_shardings=here, out_shardings=here, **kwargs
        )


def target(device: Device, deterministic: bool = False) -> Target:
    """Describes `device` as a target to compile for."""
    if device.platform == "cpu":
        return Target(device, "cpu")
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    memory = (device.memory_stats() or {}).get("bytes_limit", 4 << 30)
    return Target(device, platform, memory, deterministic)


def core_count() -> int:
    """Returns the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
