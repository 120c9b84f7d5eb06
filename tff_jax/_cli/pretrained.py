"""What `--model hf:NAME` changes in `tff-jax train`."""

from collections.abc import Callable
from pathlib import Path

import jax

from tff_jax import data, learning
from tff_jax._cli.options import Flags
from tff_jax._support.aliases import Native
from tff_jax.data.tasks.loading import details_of
from tff_jax.learning.models.model import network_of
from tff_jax.learning.runs.folder import folders

# By optimizer, for all the weights and for LoRA.
_RATES = {"adam": (5e-5, 1e-3), "momentum": (2e-4, 5e-3), "sgd": (2e-3, 5e-2)}
_MADE_FOR_SGD = ["scaffold", "fednova"]


def name_in(flags: Flags) -> str | None:
    """`hf:function` still means a module of one's own, if there is an hf.py."""
    prefix, _, name = (flags["model"] or "").partition(":")
    is_own = name.isidentifier() and (Path("hf.py").exists() or Path("hf/__init__.py").exists())
    if prefix != "hf" or not name or is_own:
        return None
    return str(Path(name).expanduser().resolve()) if Path(name).expanduser().is_dir() else name


def run_of(flags: Flags) -> Path | None:
    """The run that saved the model, if the model is still in that run's folder."""
    name = name_in(flags)
    if name is None or not Path(name).is_dir():
        return None
    folder = Path(name).parent
    has_ended = (folder / "config.json").exists() and (folder / folders.WEIGHTS).exists()
    return folder if has_ended else None


def defaults(flags: Flags, is_given: Callable[[str], bool]) -> Flags:
    """The flags to change, since the usual ones would ruin a pretrained model."""
    is_kept = is_given("optimizer") or flags["algorithm"] in _MADE_FOR_SGD
    optimizer = flags["optimizer"] if is_kept else "adam"
    rate = flags["lr"] if is_given("lr") else _RATES[optimizer][bool(flags["lora"])]
    return {"optimizer": optimizer, "lr": rate}


class Pretrained:
    def __init__(self, name: str, flags: Flags, task: data.Task) -> None:
        from tff_jax.learning.models.pytorch import pretrained

        self._encoding = details_of(task).encoding
        is_bfloat16 = flags["precision"] == "bfloat16"
        wanted = pretrained.Wanted(name, flags["lora"], is_bfloat16, flags["seed"])
        self._module = pretrained.loaded(wanted, self._encoding, task.train.features["y"][1])
        roles = {"frozen": flags["freeze"], "local": flags["local"]}
        self.model: learning.Model = pretrained.as_model(self._module, self._encoding, **roles)

    def describe(self, flags: Flags) -> str:
        parts = network_of(self.model).shared
        trained, frozen, _ = (sum(x.size for x in jax.tree.leaves(part)) for part in parts)
        optimizer = f"{flags['optimizer']} at {flags['lr']:g}"
        return f"Weights: {trained:,} trained by {optimizer}; {frozen:,} frozen"

    def save(self, folder: Path, weights: Native) -> str:
        from tff_jax.learning.models.pytorch import pretrained

        return pretrained.save(folder, self._module, weights, self._encoding)
