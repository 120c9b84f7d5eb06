"""Fine-tunes distilgpt2 with LoRA, then loads the adapter back into peft. It needs the extra `hf`.

The text is Python's language reference, which comes with Python (© Python Software Foundation).
Each of its topics is a client, and the model is tested on topics that it never saw.
"""

from pydoc_data.topics import topics

import numpy as np
import optax
import peft
import torch
import transformers

from tff_jax import data, learning

NAME = "distilbert/distilgpt2"
LENGTH = 64


def windows_by_topic(tokenizer):
    """Yields each topic's examples. A paragraph that topics share goes only to the first."""
    seen = set()
    for topic in sorted(topics, key=lambda topic: len(topics[topic])):
        paragraphs = [" ".join(each.split()) for each in topics[topic].split("\n\n")]
        tokens = tokenizer("\n".join(x for x in paragraphs if x not in seen), verbose=False)
        seen.update(paragraphs)
        if count := min(len(tokens.input_ids) // (LENGTH + 1), 12):
            windows = np.reshape(tokens.input_ids[: count * (LENGTH + 1)], (count, -1))
            yield topic, ({"input_ids": windows[:, :-1]}, windows[:, 1:])  # `y` is the next token.


def perplexity_in_pytorch(module, clients):
    x = np.concatenate([clients[topic]["x"]["input_ids"] for topic in clients.ids])
    y = np.concatenate([clients[topic]["y"] for topic in clients.ids])
    with torch.no_grad():
        logits = module.eval()(input_ids=torch.tensor(x)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).long().ravel())
    return loss.exp().item()


def main(folder="runs/adapter"):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    train, test = data.from_clients(windows_by_topic(tokenizer)).split_clients(0.1)
    lora = peft.LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM", fan_in_fan_out=True)
    module = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME), lora)
    before = perplexity_in_pytorch(module, test)

    model = learning.from_torch(module, metrics="perplexity")
    algorithm = learning.fed_avg(model, train.batch_type(4), optax.adam(3e-3))
    result = learning.train(algorithm, train, 12, clients_per_round=4, test=test, eval_every=6)
    module.load_state_dict(result.weights)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    after = result.metrics[-1]["test_perplexity"]
    reloaded = perplexity_in_pytorch(peft.AutoPeftModelForCausalLM.from_pretrained(folder), test)
    print(f"test perplexity: {before:.1f}, then {after:.1f}; reloaded by peft: {reloaded:.1f}")
    return before, after, reloaded


if __name__ == "__main__":
    main()
