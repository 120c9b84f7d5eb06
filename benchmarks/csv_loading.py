"""Times `data.load` on a CSV of 20 numbers against `pyarrow.csv.read_csv`, in turn.

Each is called twice in a new process. The first call also pays for what it imports.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CODE = """
import sys, time
from pathlib import Path
{imports}
for _ in range(2):
    start = time.perf_counter()
    {call}(sys.argv[1])
    print(time.perf_counter() - start)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
OURS = CODE.format(imports="from tff_jax.data import load", call="load")
ARROW = CODE.format(imports="from pyarrow.csv import read_csv", call="read_csv")


def write(path, rows, gaps=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50_000, 20))
    cells = np.where(rng.random(x.shape) < gaps, "", np.char.mod("%.6g", x))
    block = "".join(",".join([*row, str(int(y))]) + "\n" for row, y in zip(cells, x[:, 0] > 0))
    with open(path, "w") as file:
        file.write(",".join([*(f"x{i}" for i in range(20)), "label"]) + "\n")
        file.writelines([block] * (rows // 50_000))
    return path


def measured(code, path, **variables):
    output = subprocess.check_output([sys.executable, "-c", code, path], env=os.environ | variables)
    first, second, kilobytes = map(float, output.split())
    return first, second, kilobytes / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = range(parser.parse_args().turns)
    with tempfile.TemporaryDirectory() as folder:
        for gaps in 0.05, 0:
            path = write(Path(folder, "a.csv"), 500_000, gaps)
            runs = [(measured(OURS, path), measured(ARROW, path)) for _ in turns]
            for call in 0, 1:
                pairs = [(ours[call], arrow[call]) for ours, arrow in runs]
                ours, arrow = map(statistics.median, zip(*pairs))
                ratio = statistics.median(a / (2 * b + 1) for a, b in pairs)
                title = f"{gaps:.0%} empty, call {call + 1}"
                print(f"{title}: {ours:.2f} s, Arrow {arrow:.2f} s, {ratio:.2f} of 2x + 1 s")
        large = write(Path(folder, "large.csv"), 5_000_000)
        limit = {"TFF_JAX_DATA_MEMORY": "64M"}
        runs = [[measured(OURS, each, **limit) for each in (path, large)] for _ in turns[:3]]
        ratio = statistics.median(b[1] / a[1] for a, b in runs)
        peaks = " and ".join(f"{peak:,.0f}" for _, _, peak in runs[0])
        print(f"Ten times the rows, with 64 MB for data: {ratio:.1f}x, peaks {peaks} MB")


if __name__ == "__main__":
    main()
