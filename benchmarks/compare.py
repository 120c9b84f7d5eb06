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
OURS = "tff_jax"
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
LOSS_TOLERANCE = 0.003  # Rounding moves `mlp` and `cnn` by about 0.001 in three rounds.


def commands(workload, peers):
    def command(python, name, flags=""):
        return [str(python), str(HERE / f"run_{name}.py"), workload, *flags.split()]

    found = {
        OURS: command(sys.executable, OURS),
        f"{OURS} --lists": command(sys.executable, OURS, "--lists"),
        "plain_jax": command(sys.executable, "plain_jax"),
    }
    for name, flags in PEERS.items():
        python = peers / name / "bin" / "python"
        if workload in flags and python.exists():
            found[name] = command(python, name, flags[workload])
    return found


def run(command, seconds):
    env = {**os.environ, "PEER_SECONDS": str(seconds)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(workload, results):
    """Prints a table, and returns whether all runs reached our loss."""
    print(f"\n{workload}: median (range) of {len(results[OURS])} runs; ratios are within a turn\n")
    print("| Runner | Round, s | Over ours | First round, s | Over ours | Test loss |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [name]
        for key, digits in [("steady_s", 3), ("first_round_s", 2)]:
            ratios = [run[key] / ours[key] for run, ours in zip(runs, results[OURS])]
            cells += [spread([run[key] for run in runs], digits), spread(ratios, 2)]
        print(f"| {' | '.join(cells)} | {runs[0]['test_loss']:.4f} |", flush=True)
    losses = [run["test_loss"] for runs in results.values() for run in runs]
    return all(abs(loss - losses[0]) <= LOSS_TOLERANCE for loss in losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers"), help="setup_peers.sh's DIR"
    )
    parser.add_argument("--turns", type=int, default=5, help="runs of each command")
    parser.add_argument(
        "--seconds", type=float, default=5, help="of steady rounds in a run, at most"
    )
    args = parser.parse_args()
    different = []
    for workload in args.workloads:
        runners = commands(workload, args.peers)
        results = {name: [] for name in runners}
        for _ in range(args.turns):
            for name, command in runners.items():
                results[name].append(run(command, args.seconds))
        if not report(workload, results):
            different.append(workload)
    if different:
        sys.exit(f"The test losses differ on {', '.join(different)}: not the same work.")


if __name__ == "__main__":
    main()
