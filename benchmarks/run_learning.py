"""FedAvg through `tff_jax.learning`, which also computes metrics and guards against bad updates."""

import argparse
import sys
import time
from importlib.metadata import version

import timing
import workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=workloads.SPECS)
parser.add_argument("--profile", action="store_true", help="print where a round's time went")
args = parser.parse_args()

start = time.perf_counter()
import fedavg
import tff_jax as tff

import_seconds = time.perf_counter() - start
work = workloads.load(args.workload)
timer = timing.Timer(work)

algorithm, data = fedavg.build_algorithm(work)
state = algorithm.initialize()
while not timer.done:
    cohort = data.cohort(work.cohort(len(timer.seconds)), work.batch)
    state, _, _ = algorithm.next(state, cohort)
    timer.lap(state.weights.params)
if args.profile:
    print(tff.profile(algorithm.next, state, cohort), file=sys.stderr)
timer.report("learning", version("tff-jax"), vars(args), import_seconds)
