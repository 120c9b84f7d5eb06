"""Times a sweep of 4 rates and 4 seeds on `digits` against its 16 commands, and compares the files.

Each turn begins with no compiled programs in the cache, unless `--warm` is given.
"""

import argparse
import filecmp
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RATES = ["0.01", "0.03", "0.1", "0.3"]
SEEDS = range(4)
FILES = "metrics.csv weights.safetensors config.json curves.png next.tffjax".split()


def timed(cache, line):
    env = {**os.environ, "TFF_JAX_CACHE": str(cache)}
    start = time.perf_counter()
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-m", "tff_jax", *line.split(), "--quiet"], env=env, check=True)
    return time.perf_counter() - start


def turn(folder, caches):
    """The sweep runs between the two halves of the commands."""
    runs = {
        f"lr={rate}/seed-{seed}": f"--lr {rate} --seed {seed}" for rate in RATES for seed in SEEDS
    }
    lines = [f"train {flags} --out {folder}/single/{name}" for name, flags in runs.items()]
    grid = f"sweep --vary lr={','.join(RATES)} --seeds {len(SEEDS)} --out {folder}/sweep"
    singles = sum(timed(caches[0], line) for line in lines[:8])
    together = timed(caches[1], grid)
    singles += sum(timed(caches[0], line) for line in lines[8:])
    for name in runs:
        same, *_ = filecmp.cmpfiles(folder / "single" / name, folder / "sweep" / name, FILES, False)
        if same != FILES:
            sys.exit(f"In {name}, only these files are the same: {same}")
    print(f"commands {singles:.1f} s, sweep {together:.1f} s: {together / singles:.3f}", flush=True)
    return together / singles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm", action="store_true")
    args = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        if args.warm:
            timed(f"{scratch}/cache", f"train --out {scratch}/first")
        for folder in (Path(scratch, str(number)) for number in range(args.turns)):
            caches = [f"{scratch}/cache"] * 2 if args.warm else [folder / "a", folder / "b"]
            ratios.append(turn(folder, caches))
    print(f"median {statistics.median(ratios):.3f}; all 16 runs' files are the same in each turn")


if __name__ == "__main__":
    main()
