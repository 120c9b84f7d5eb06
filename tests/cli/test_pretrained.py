"""`--model hf:FOLDER` on small models. What a run saves predicts alike in their own libraries."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tff_jax._cli import main

pytestmark = pytest.mark.slow

torch, hf, peft, tokenizers = map(pytest.importorskip, "torch transformers peft tokenizers".split())
WORDS = "[PAD] [UNK] [END] rain sun wind snow cold warm today again".split()
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS[3:], RNG.integers(1, 7))) for _ in range(24)]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.5}
FEW = "--rounds 1 --batch-size 4 --lr 0.05 --out run"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """In a folder with a table, and the models `bert` and `gpt2`. It returns what was printed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    rows = [
        f"{100 + i},{'ab'[i % 2]},{x},{'wet' if 'rain' in x else 'dry'}"
        for i, x in enumerate(TEXTS)
    ]
    Path("notes.csv").write_text("\n".join(["id,client,note,weather", *rows]))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    sizes = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 8}
    models = {
        "bert": (hf.BertModel(hf.BertConfig(**sizes, intermediate_size=8)), {"pad_token": "[PAD]"}),
        "gpt2": (hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)), {"eos_token": "[END]"}),
    }
    for name, (model, special) in models.items():
        model.save_pretrained(name)
        hf.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(name)

    def run(line, status=0):
        capsys.readouterr()
        assert main(line.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        assert not status or err.splitlines()[-1].startswith("Error: ")
        return err if status else out

    return run


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def logits_by(model, texts):
    """A text at a time, so without padding."""
    tokenizer = hf.AutoTokenizer.from_pretrained("run/pretrained")
    with torch.no_grad():
        return [model.eval()(**tokenizer(x, return_tensors="pt")).logits[0] for x in texts]


def test_classifying_texts_with_lora(cli):
    printed = cli(f"train --data notes.csv --label-column weather --model hf:bert --lora 2 {FEW}")
    assert "Text: note" in printed
    rows = table(cli("predict run notes.csv"))
    assert [row["id"] for row in rows] == [str(100 + i) for i in range(24)]
    base = hf.AutoModelForSequenceClassification.from_pretrained("bert", num_labels=2)
    model = peft.PeftModel.from_pretrained(base, "run/adapter")
    assert all(x.any() for name, x in model.named_parameters() if "lora_B" in name)
    chances = torch.stack(logits_by(model, TEXTS)).softmax(1)
    np.testing.assert_allclose([float(row["probability_wet"]) for row in rows], chances[:, 1], 1e-4)
    assert [row["prediction"] for row in rows] == [["dry", "wet"][i] for i in chances.argmax(1)]


def test_a_language_model_learns_each_next_token(cli):
    Path("texts.csv").write_text("\n".join(["text", *TEXTS]))
    cli(f"train --data texts.csv --clients 2 --model hf:gpt2 --lora 2 {FEW}")
    logits = logits_by(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"), TEXTS)
    following = torch.tensor(
        [WORDS.index(x) for text in TEXTS for x in [*text.split()[1:], "[END]"]]
    )
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), following).item()
    assert f"{loss:.4f}" in cli("evaluate run texts.csv")
    found = [row["prediction"] for row in table(cli("predict run texts.csv"))]
    assert found == [WORDS[each[-1].argmax()] for each in logits]


def test_images_of_any_size_train_a_whole_model(cli):
    config = hf.ViTConfig(**SIZES, intermediate_size=8, image_size=8, patch_size=4, num_labels=5)
    hf.ViTForImageClassification(config).save_pretrained("vit")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
    for i in range(10):
        Path(folder := f"photos/{['cat', 'dog'][i % 2]}").mkdir(parents=True, exist_ok=True)
        shape = (9 + i, 12, 3) if i % 3 else (20, 10)
        Image.fromarray(RNG.integers(0, 256, shape, np.uint8)).save(f"{folder}/{i}.png")
    assert "takes text, and no column is" in cli("train --data photos --model hf:bert", 1)
    cli(f"train --data photos --clients 2 --model hf:vit {FEW}")
    rows = table(cli("predict run photos"))
    pipeline = hf.pipeline("image-classification", "run/pretrained", device="cpu")
    assert len(rows) == 10
    for row in rows:
        best = pipeline(row["file"], function_to_apply="softmax")[0]
        assert row["prediction"] == best["label"]
        assert float(row[f"probability_{best['label']}"]) == pytest.approx(best["score"], 1e-4)


def test_mistakes_are_named(cli):
    Path("pickled").mkdir()
    for path in Path("gpt2").glob("*.json"):
        Path("pickled", path.name).write_bytes(path.read_bytes())
    torch.save({}, "pickled/pytorch_model.bin")
    Path("numbers.csv").write_text("a,label\n" + "1,0\n2,1\n" * 9)
    Path("texts.csv").write_text("\n".join(["text", *TEXTS]))
    for flags, cause in {
        "texts.csv --model hf:bert": "sees the tokens that follow",
        "texts.csv --model hf:pickled": "with safetensors weights",
        "texts.csv --model hf:gpt2 --max-length 9": "takes 8 tokens. Lower --max-length",
        "numbers.csv --model hf:bert": "takes text, and no column is",
    }.items():
        assert cause in cli(f"train --clients 2 --data {flags}", 1)
    assert "--lora needs --model hf:" in cli("train --model linear --lora 2", 2)
