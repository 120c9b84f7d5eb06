"""Keeps a stage's work within the memory that there is.

On a CPU this has to be checked first: the operating system would grant a request for too much, and
kill the process when it used that memory.
"""

import threading
from typing import Any

import jax

from tff_jax_executor.values import devices, host

_USABLE = 0.75  # The fraction of the memory that workers fill before they wait for one another.
# A large model's operations keep several cores busy, and fewer clients at once take less memory.
_CORES_FOR_A_LARGE_MODEL = 4
_ADVICE = (
    "Lower the batch size, or the size of an example, such as a text's length. Freezing more of a "
    "model helps too."
)


def concurrency_limit(compiled: jax.stages.Compiled, is_large: bool) -> threading.Semaphore:
    """Returns a semaphore that admits as many runs of a CPU's program at once as fit in memory.

    Raises a `MemoryError` if even one would not fit.
    """
    sizes: Any = compiled.memory_analysis()
    needed = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    allowed = min(host.allowed_memory(), 2**60)  # It is infinite where there is no known limit.
    if needed > allowed:
        raise MemoryError(
            f"One client's work needs {needed / 2**30:,.1f} GiB, and this process may use "
            f"{allowed / 2**30:,.1f}. {_ADVICE}"
        )
    free = _USABLE * allowed - sizes.argument_size_in_bytes
    count = int(free / max(needed, 1))
    if is_large:
        count = min(count, devices.core_count() // _CORES_FOR_A_LARGE_MODEL)
    return threading.Semaphore(max(count, 1))


def explained(error: Exception, group: int) -> Exception:
    """Returns XLA's out-of-memory error again, with advice on what to do."""
    what = "One client's work" if group == 1 else f"A group of {group} clients"
    advice = _ADVICE if group == 1 else "Lower the context's group_size, or leave it out."
    cause = str(error).partition("\n")[0]
    return type(error)(f"{what} doesn't fit in the device's memory. {advice} XLA says: {cause}")
