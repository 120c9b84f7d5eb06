"""What a site keeps for one run: its last memories, and a digest of the data that it began with."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from tff_jax_proto.files import replacing, write_atomically
from tff_jax_proto.sites import wire

VERSION = 1
_KEPT_ROUNDS = 4  # The server may go back to any of its three checkpoints.


class Changed(ValueError):
    """A site's data is no longer what it was when the run began."""


class ClientStateStore:
    def __init__(self, runs: Path, run: str) -> None:
        """Outside a run, nothing is kept."""
        if not re.fullmatch("([0-9a-f]{32})?", run):
            raise wire.Refusal("The run's name is malformed.")
        self._folder = runs / run if run else None

    def check_data(self, digest: str) -> None:
        if not self._folder:
            return
        path = self._folder / "data.txt"
        if not path.exists():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(path, digest.encode())
        if path.read_bytes() != digest.encode():
            raise Changed(
                "This site's data has changed since the run began, so that run can't go on. Have "
                "the server begin another."
            )

    def memory(self, token: int) -> list[np.ndarray]:
        if not self._path(token).exists():
            raise wire.Refusal(
                "It doesn't have its memory of the run's last round. Restore the folder `runs` in "
                "its kit, or begin another run."
            )
        with safetensors.safe_open(self._path(token), "numpy") as file:
            facts = json.loads(file.metadata()["tff-jax-memory"])
            if facts["version"] > VERSION:
                raise wire.Refusal("Its memory is from a newer tff-jax. Upgrade the site.")
            return [
                file.get_tensor(str(place)).view(dtype).reshape(shape)
                for place, (dtype, shape) in enumerate(facts["forms"])
            ]

    def keep(self, token: int, arrays: list[np.ndarray]) -> None:
        """It is on the disk before anything that was computed with it leaves."""
        path = self._path(token)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        facts = {"version": VERSION, "forms": [(x.dtype.name, x.shape) for x in arrays]}
        content = {
            str(place): np.frombuffer(x.tobytes(), np.uint8) for place, x in enumerate(arrays)
        }
        with replacing(path) as temporary:
            safetensors.numpy.save_file(content, temporary, {"tff-jax-memory": json.dumps(facts)})
        oldest = self._path(
            max((token >> wire.TOKEN_BITS) - _KEPT_ROUNDS + 1, 0) << wire.TOKEN_BITS
        )
        for other in [*path.parent.glob("*.safetensors"), *path.parent.glob(".tff-jax-*.tmp")]:
            if other.name < oldest.name:
                other.unlink()

    def _path(self, token: int) -> Path:
        if not self._folder:
            raise wire.Refusal("It keeps memories only for a run.")
        return self._folder / f"{token:016x}.safetensors"
