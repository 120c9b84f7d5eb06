"""FedAvg on tff-jax, from the serialized computation, with the model that the JAX peers use."""

import argparse
import sys
import time
from importlib.metadata import version

import timing
import workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=workloads.FOR_THE_CPU)
parser.add_argument("--lists", action="store_true", help="pass Python lists, not a ClientArray")
parser.add_argument("--group-size", type=int, help="override the automatic strategy")
parser.add_argument("--profile", action="store_true", help="print where a round's time went")
args = parser.parse_args()

start = time.perf_counter()
import fedavg
import jax_model
import tff_jax as tff
import tff_jax._language.public

import_seconds = time.perf_counter() - start
work = workloads.load(args.workload)
timer = timing.Timer(work)

tff.set_local_execution_context(group_size=args.group_size)
data = [list(fedavg.batches(x, y, work.batch)) for x, y in work.clients]
one_round = fedavg.build_round(jax_model.STEPS[work.model], work.init, data[0][0], work.lr)
if not args.lists:
    data = tff.ClientArray(data, tff.SequenceType(data[0][0]))
weights = work.init
while not timer.done:
    ids = work.cohort(len(timer.seconds))
    cohort = [data[i] for i in ids] if args.lists else data[ids]
    weights = one_round(weights, cohort)
    timer.lap(weights)
if args.profile:
    print(tff.profile(one_round, weights, cohort), file=sys.stderr)
timer.report("tff_jax", f"{version('tff-jax')} (jax {version('jax')})", vars(args), import_seconds)
