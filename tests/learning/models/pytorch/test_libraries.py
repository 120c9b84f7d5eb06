"""Models of transformers, peft and timm as they are: small ones, and real ones if asked for."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

torch, hf, peft, timm = map(pytest.importorskip, ["torch", "transformers", "peft", "timm"])
from torch_steps import assert_same_step, logits_of, without_dropout  # noqa: E402

RNG = np.random.default_rng(0)
ATTENDED = np.int64(np.arange(6) < np.array([[6], [4], [3]]))
TEXT = {"input_ids": RNG.integers(1, 16, (3, 6)) * ATTENDED, "attention_mask": ATTENDED}
NEXT = np.where(ATTENDED, np.roll(TEXT["input_ids"], -1, axis=1), -100)
IMAGES = np.float32(RNG.normal(size=(3, 3, 8, 8)))
CLASSES = np.array([0, 2, 1])
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = SIZES | {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**WORDS, n_positions=8))


def t5():
    config = hf.T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=1, dropout_rate=0.0)
    return hf.T5ForConditionalGeneration(config)


def bert():
    config = hf.BertConfig(**WORDS, intermediate_size=8, num_labels=3)
    return hf.BertForSequenceClassification(config)


def dinov2():
    config = hf.Dinov2Config(**SIZES, image_size=12, patch_size=4, num_labels=3)
    return hf.Dinov2ForImageClassification(config)


def llama():
    config = hf.LlamaConfig(**WORDS, intermediate_size=8, num_key_value_heads=1)
    return hf.LlamaForCausalLM(config)


def resnet():
    blocks = timm.models.resnet.BasicBlock, [1] * 4
    return timm.models.ResNet(*blocks, num_classes=3, channels=[4] * 4, zero_init_last=False)


SMALL = {
    "bert": (bert, TEXT, CLASSES),
    "bloom": (lambda: hf.BloomForCausalLM(hf.BloomConfig(**WORDS)), TEXT, NEXT),
    "dinov2": (dinov2, {"pixel_values": IMAGES}, CLASSES),
    "llama": (llama, TEXT, NEXT),
    "resnet": (resnet, np.float32(RNG.normal(size=(3, 3, 48, 48))), CLASSES),
    "t5": (t5, TEXT | {"decoder_input_ids": TEXT["input_ids"]}, NEXT),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_lora(module, **options):
    """Its second factors aren't zero, so that the first have gradients."""
    is_gpt2 = module.config.model_type == "gpt2"
    config = peft.LoraConfig(r=4, init_lora_weights=False, fan_in_fan_out=is_gpt2, **options)
    return peft.get_peft_model(module, config)


@pytest.mark.parametrize("name", SMALL)
def test_a_step(name):
    make, x, y = SMALL[name]
    assert_same_step(without_dropout(make()), x, y, padding=1)


def test_a_trained_adapter_loads_back_into_peft(tmp_path):
    gpt2().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    module = without_dropout(with_lora(base, task_type="CAUSAL_LM"))
    before = logits_of(module, TEXT)
    module.load_state_dict(assert_same_step(module, TEXT, NEXT))
    module.save_pretrained(tmp_path / "adapter")
    after = logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), TEXT)
    torch.testing.assert_close(after, logits_of(module.eval(), TEXT))
    assert not torch.allclose(after, before, atol=1e-4)


@pytest.mark.pretrained
def test_a_step_of_resnet18():
    module = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert_same_step(module, np.float32(RNG.normal(size=(3, 3, 64, 64))), CLASSES, 0.1, 1, 1e-3)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"],
    ids=["distilbert", "distilgpt2", "smollm2"],
)
def test_a_step_of_a_text_model(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["Rain is due by the evening.", "Add the salt last.", "She won the race by a length."]
    x = dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="np"))
    if name.endswith("uncased"):
        module = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
        y = CLASSES
    else:
        module = with_lora(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        y = np.where(x["attention_mask"], x["input_ids"], -100)[:, 1:]
        x = {name: each[:, :-1] for name, each in x.items()}
    assert_same_step(without_dropout(module), x, y, 0.1, tolerance=1e-3)
