"""A LoRA round of distilgpt2, against a plain PyTorch loop over the same clients.

It needs the extra `hf`, and downloads the model. Each runner has a process of its own, whose peak
memory is read, and they take turns.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

CLIENTS = 4
STEPS = 3
BATCH = 4
LENGTH = 64
RATE = 0.01
ROUNDS = 3


def module_and_tokens(name, dropout):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in base.modules():
        if isinstance(layer, torch.nn.Dropout) and not dropout:
            layer.p = 0.0
    module = peft.get_peft_model(base, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))
    shape = CLIENTS, STEPS * BATCH, LENGTH + 1
    return module, np.random.default_rng(0).integers(base.config.vocab_size, size=shape)


def pytorch(module, tokens):
    import torch

    trained = [p for p in module.train().parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, RATE)

    def assign(values):
        for parameter, value in zip(trained, values):
            parameter.data.copy_(value)

    while True:
        start = [p.detach().clone() for p in trained]
        ends = []
        losses = []
        for own in torch.tensor(tokens):
            assign(start)
            for batch in own.split(BATCH):
                optimizer.zero_grad()
                logits = module(input_ids=batch[:, :-1]).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].ravel())
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                del logits, loss
            ends.append([p.detach().clone() for p in trained])
        assign([torch.stack(each).mean(0) for each in zip(*ends)])
        yield np.mean(losses)


def tff_jax(module, tokens):
    from tff_jax import data, learning

    clients = data.from_clients(
        {id: ({"input_ids": own[:, :-1]}, own[:, 1:]) for id, own in enumerate(tokens)}
    )
    algorithm = learning.fed_avg(learning.from_torch(module), clients.batch_type(BATCH), RATE)
    state = algorithm.initialize()
    while True:
        state, metrics, _ = algorithm.next(state, clients.cohort(range(CLIENTS), BATCH))
        yield metrics["loss"]


RUNNERS = {"pytorch": pytorch, "tff_jax": tff_jax}


def measure(options):
    rounds = RUNNERS[options.runner](*module_and_tokens(options.model, options.dropout))
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        loss = float(next(rounds))
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    usual = statistics.median(seconds[1:])
    return {"round s": usual, "set-up s": seconds[0] - usual, "peak MB": peak, "loss": loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dropout", action="store_true", help="keep the model's, so losses differ")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--runner", choices=RUNNERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runner:
        return print(json.dumps(measure(options)))

    def run(runner):
        command = [sys.executable, *sys.argv, "--runner", runner]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    turns = [list(map(run, RUNNERS)) for _ in range(options.turns)]
    print(f"{'':10}{'PyTorch':>10}{'tff-jax':>10}   tff-jax over PyTorch")
    for name in turns[0][0]:
        pairs = np.array([[each[name] for each in turn] for turn in turns])
        (theirs, ours) = np.median(pairs, axis=0)
        ratios = pairs[:, 1] / pairs[:, 0]
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name:10}{theirs:10.5g}{ours:10.5g}   {spread * (name != 'set-up s')}")


if __name__ == "__main__":
    main()
