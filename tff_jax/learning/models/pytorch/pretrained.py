"""Models from Hugging Face, with a head for a task, and with LoRA if asked."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import torch

from tff_jax._support import hub
from tff_jax._support.aliases import Native
from tff_jax._support.hub import ADAPTER, WHOLE
from tff_jax.data.tasks.encoding import Encoding
from tff_jax.data.tasks.processors import Tokenizer
from tff_jax.learning.models.adapters.torch_adapter import from_torch
from tff_jax.learning.models.model import Model


class Wanted(NamedTuple):
    name: str  # On the Hub, or a folder.
    rank: int | None
    is_bfloat16: bool  # For what LoRA leaves frozen.
    seed: int


def loaded(wanted: Wanted, encoding: Encoding, label_shape: tuple[int, ...]) -> Native:
    options: dict[str, Any] = {"use_safetensors": True, "output_loading_info": True, **hub.NO_CODE}
    options["dtype"] = torch.bfloat16 if wanted.is_bfloat16 and wanted.rank else torch.float32
    if not encoding.is_language:
        names = list(map(str, encoding.classes or range(math.prod(label_shape))))
        options |= {"num_labels": len(names), "ignore_mismatched_sizes": True}
    with hub.loading(wanted.name), torch.random.fork_rng([]):
        torch.manual_seed(wanted.seed)  # Of the new layers.
        module, report = _kind(encoding).from_pretrained(wanted.name, **options)
        if not encoding.is_language:
            module.config.id2label = dict(enumerate(names))
            module.config.label2id = {name: place for place, name in enumerate(names)}
            module.config.problem_type = None
        if isinstance(encoding.processor, Tokenizer):
            module.config.pad_token_id = encoding.processor.own.pad_token_id
        new = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
        if len(new) > len(module.state_dict()) / 2:
            raise ValueError(f"Its files lack most of its weights, such as {min(new)!r}.")
        if wanted.rank:
            module = _with_lora(module, wanted.rank, new, encoding)
    if encoding.is_language and _looks_ahead(module):
        raise ValueError(
            f"{wanted.name} sees the tokens that follow, so it can't learn to predict them. Give "
            "the data's --label-column, or choose a causal model, such as distilbert/distilgpt2."
        )
    return module


def _kind(encoding: Encoding) -> Any:
    transformers = hub.library()
    if encoding.is_language:
        return transformers.AutoModelForCausalLM
    if isinstance(encoding.processor, Tokenizer):
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForImageClassification


def _with_lora(module: Native, rank: int, new: list[str], encoding: Encoding) -> Native:
    """On each dense layer, or else each convolution. The head and all new layers train whole."""
    heads = {name.rpartition(".")[0] for name in new}
    if not encoding.is_language:
        outer = (n for n, x in module.named_children() if x is not module.base_model)
        if module.base_model is not module:
            inside = tuple(f"{name}." for name in outer)
            heads |= {
                n.rpartition(".")[0] for n, _ in module.named_parameters() if n.startswith(inside)
            }
    kinds = {
        name: type(layer).__name__
        for name, layer in module.named_modules()
        if name not in heads and layer is not module.get_output_embeddings()
        if getattr(layer, "groups", 1) == 1
    }
    chosen = [name for name, kind in kinds.items() if kind in ("Linear", "Conv1D")]
    config = hub.library("peft").LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=chosen or [name for name, kind in kinds.items() if kind == "Conv2d"],
        modules_to_save=sorted(heads) or None,
        fan_in_fan_out="Conv1D" in kinds.values(),
    )
    return _adapted(module, config)


def _adapted(module: Native, config: Any) -> Native:
    return hub.library("peft").get_peft_model(module, config)


def _looks_ahead(module: Native) -> bool:
    with hub.quiet(), torch.no_grad():
        first, second = (module.eval()(torch.tensor([[5, x]])).logits[0, 0] for x in (6, 7))
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-6)


def as_model(module: Native, encoding: Encoding, **options: Any) -> Model:
    if encoding.is_language:
        return from_torch(module, metrics="perplexity", **options)
    return from_torch(module, loss=None if encoding.classes else _squared_error, **options)


def _squared_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return (outputs.reshape(y.shape) - y) ** 2


def save(folder: Path, module: Native, weights: Native, encoding: Encoding) -> str:
    """Returns the name of the folder that has the weights."""
    processor: Any = encoding.processor
    with hub.quiet():
        processor.own.save_pretrained(folder / WHOLE)
        if not hasattr(module, "peft_config"):
            module.save_pretrained(folder / WHOLE, state_dict=dict(weights))
            return WHOLE
        module.config.save_pretrained(folder / WHOLE)
        module.save_pretrained(folder / ADAPTER, state_dict=weights, save_embedding_layers=False)
        processor.own.save_pretrained(folder / ADAPTER)  # Or peft looks for it on the Hub.
    return ADAPTER


def restored(folder: Path, encoding: Encoding) -> Model:
    """Of the form that the run trained. Its weights are yet to be read."""
    with hub.loading(folder / WHOLE), torch.random.fork_rng([]):
        config = hub.library().AutoConfig.from_pretrained(folder / WHOLE, **hub.NO_CODE)
        module = _kind(encoding).from_config(config, **hub.NO_CODE)
        if not any((folder / WHOLE).glob("*.safetensors")):
            adapter = hub.library("peft").LoraConfig.from_pretrained(str(folder / ADAPTER))
            adapter.inference_mode = False
            module = _adapted(module, adapter)
    return as_model(module, encoding)
