"""Runs tff-jax, hand-written JAX and the installed peers in turn, and compares their rounds."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import workloads

HERE = Path(__file__).parent
# The fastest flags found for each peer, by workload.
PEERS = {
    "drjax": {
        "mlp": "--devices 2",
        "cross_device": "--devices 2 --group 50",
        "cnn": "--devices 2 --group 1 --unroll",
    },
    "fedjax": {
        "mlp": "--sync --legacy-runtime",
        "cross_device": "--sync --legacy-runtime",
        "cnn": "",
    },
    "pfl": dict.fromkeys(workloads.SPECS, "--workers 2"),
}
GPU_FLAGS = {"drjax": {"transformer": "--group 50"}, "vmap": {"transformer": "--group 100"}}


def cpu_runners(workload):
    """Lists the runners, each as a script's name and flags. Others must match the first's loss."""
    peers = [f"{name} {flags[workload]}" for name, flags in PEERS.items() if workload in flags]
    learning = ["train"] if workload in workloads.SPECS else []
    return ["tff_jax", "tff_jax --lists", *learning, "plain_jax", *peers]


def gpu_runners(workload):
    others = [f"{name} {flags.get(workload, '')}" for name, flags in GPU_FLAGS.items()]
    return ["train", "train --precision bfloat16", "train --deterministic", *others]


def commands(workload, peers, on_gpu):
    found = {}
    for runner in gpu_runners(workload) if on_gpu else cpu_runners(workload):
        name, *flags = runner.split()
        python = peers / name / "bin" / "python" if name in PEERS else Path(sys.executable)
        if python.exists():
            label = name if name in PEERS else runner.strip()
            found[label] = [str(python), str(HERE / f"run_{name}.py"), workload, *flags]
    return found


def has_gpu():
    """Asks in another process, so that this one holds none of its memory."""
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "gpu"


def run(command, seconds, shrink):
    env = {**os.environ, "PEER_SECONDS": str(seconds), "PEER_SHRINK": str(shrink)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def spread(values, digits):
    low = min(values)
    middle = statistics.median(values)
    high = max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(workload, results):
    """Prints a table, and returns whether all runs reached the result of the first."""
    ours = next(iter(results.values()))
    print(f"\n{workload}: median (range) of {len(ours)} runs; ratios are within a turn\n")
    print("| Runner | Round, s | Over ours | First round, s | Over ours | Check |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [name]
        for key, digits in [("steady_s", 4), ("first_round_s", 2)]:
            ratios = [run[key] / own[key] for run, own in zip(runs, ours)]
            cells += [spread([run[key] for run in runs], digits), spread(ratios, 2)]
        print(f"| {' | '.join(cells)} | {runs[0]['check']:.4f} |", flush=True)
    exact = [run for name, runs in results.items() for run in runs if "bfloat16" not in name]
    return all(abs(run["check"] - ours[0]["check"]) <= run["tolerance"] for run in exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        help="by default, all that suit the device",
    )
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers"), help="setup_peers.sh's DIR"
    )
    parser.add_argument("--turns", type=int, default=5, help="runs of each command")
    parser.add_argument(
        "--seconds", type=float, default=5, help="of steady rounds in a run, at most"
    )
    parser.add_argument(
        "--shrink", type=int, default=1, help="divides the cohorts of the papers' workloads"
    )
    args = parser.parse_args()
    on_gpu = has_gpu()
    suited = [*workloads.SPECS, *workloads.PAPERS] if on_gpu else workloads.FOR_THE_CPU
    different = []
    for workload in args.workloads or suited:
        as_on_gpu = workload in workloads.PAPERS or (on_gpu and workload in workloads.SPECS)
        runners = commands(workload, args.peers, as_on_gpu)
        results = {name: [] for name in runners}
        for _ in range(args.turns):
            for name, command in runners.items():
                results[name].append(run(command, args.seconds, args.shrink))
        if not report(workload, results):
            different.append(workload)
    if different:
        sys.exit(f"The checks differ on {', '.join(different)}: not the same work.")


if __name__ == "__main__":
    main()
