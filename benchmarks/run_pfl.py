"""FedAvg on pfl's PyTorch backend. `--workers 2` uses its multi-process mode."""

import argparse
import itertools
import os
import subprocess
import sys
import time
from importlib.metadata import version

import timing
import workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=workloads.SPECS)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--workers", type=int, default=1)
args = parser.parse_args()
rank = int(os.environ.get("PFL_WORKER_RANK", 0))
others = []
if args.workers > 1 and rank == 0:
    addresses = ",".join(f"127.0.0.1:{29500 + i}" for i in range(args.workers))
    os.environ.update(PFL_WORKER_ADDRESSES=addresses, PFL_WORKER_RANK="0", GLOO_SOCKET_IFNAME="lo")
    for i in range(1, args.workers):
        env = {**os.environ, "PFL_WORKER_RANK": str(i)}
        others.append(subprocess.Popen([sys.executable, *sys.argv], env=env))

start = time.perf_counter()
import torch
import torch.nn.functional as F
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

import_seconds = time.perf_counter() - start
torch.set_num_threads(args.threads)
work = workloads.load(args.workload)
timer = timing.Timer(work)
TO_TORCH = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}
FROM_TORCH = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = []
        for i, w in enumerate(work.init):
            w = torch.tensor(w).permute(TO_TORCH[w.ndim]).contiguous()
            w = w.to(memory_format=torch.channels_last) if w.ndim == 4 else w
            self.weights.append(torch.nn.Parameter(w))
            self.register_parameter(f"p{i}", self.weights[-1])

    def loss(self, x, y):
        for i in range(0, len(self.weights), 2):
            w, b = self.weights[i : i + 2]
            if w.ndim == 4:
                x = x.view(-1, 28, 28, 1).permute(0, 3, 1, 2) if x.ndim == 2 else x
                x = F.max_pool2d(F.conv2d(x, w, b, padding=2).relu(), 2)
            else:
                x = F.linear(x.permute(0, 2, 3, 1).flatten(1) if x.ndim == 4 else x, w, b)
                x = x.relu() if i + 2 < len(self.weights) else x
        return F.cross_entropy(x, y)

    def metrics(self, x, y):  # pfl always evaluates in round 0; make that free.
        return {"examples": Weighted.from_unweighted(len(y))}


class Lap(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        timer.lap(lambda: [w.detach().permute(FROM_TORCH[w.ndim]).numpy() for w in net.weights])
        done = [timer.done]
        if args.workers > 1:
            torch.distributed.broadcast_object_list(done)
        return done[0], Metrics()


net = Net()
data = [Dataset((torch.from_numpy(x), torch.from_numpy(y).long())) for x, y in work.clients]
users = (i for r in itertools.count() for i in work.cohort(r))
FederatedAveraging().run(
    NNAlgorithmParams(10**6, 10**6, train_cohort_size=work.cohort_size, val_cohort_size=None),
    SimulatedBackend(
        FederatedDataset(data.__getitem__, users.__next__), None, [WeightByDatapoints()]
    ),
    PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
    NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch
    ),
    callbacks=[Lap()],
    send_metrics_to_platform=False,
)
for other in others:
    other.wait()
if rank == 0:
    timer.report("pfl", f"{version('pfl')} (torch {torch.__version__})", vars(args), import_seconds)
