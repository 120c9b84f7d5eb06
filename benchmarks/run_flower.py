"""Flower's plain round of `sites_workload`, over TLS, with clients that stay up between rounds.

run_flower.py KITS ADDRESS [SITE]. The server runs a round for each line that it reads.
"""

import os
import sys
from pathlib import Path

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import flwr
import numpy as np

import sites_workload as workload


class Site(flwr.client.NumPyClient):
    def __init__(self, number):
        self.x, self.y = workload.examples(number)

    def fit(self, parameters, config):
        first, second = parameters
        hidden = np.maximum(self.x @ first, 0)
        odds = np.exp(hidden @ second)
        error = odds / odds.sum(axis=1, keepdims=True)
        error[np.arange(len(self.y)), self.y] -= 1
        error *= workload.RATE / len(self.y)
        first -= self.x.T @ ((error @ second.T) * (hidden > 0))
        second -= hidden.T @ error
        return [first, second], len(self.y), {}


class Paced(flwr.server.strategy.FedAvg):
    def configure_fit(self, server_round, parameters, client_manager):
        print(flush=True)
        if sys.stdin.readline().strip() == "end":
            print(workload.check(flwr.common.parameters_to_ndarrays(parameters)), flush=True)
        return super().configure_fit(server_round, parameters, client_manager)


def main(kits, address, site=None):
    names = "authority.pem", "certificate.pem", "key.pem"
    pems = tuple(Path(kits, "server", name).read_bytes() for name in names)
    if site is not None:
        client = Site(int(site)).to_client()
        flwr.client.start_client(server_address=address, client=client, root_certificates=pems[0])
        return
    first = flwr.common.ndarrays_to_parameters(workload.first_weights())
    strategy = Paced(
        min_fit_clients=3, min_available_clients=3, fraction_evaluate=0, initial_parameters=first
    )
    config = flwr.server.ServerConfig(num_rounds=10**6)
    flwr.server.start_server(
        server_address=address, config=config, strategy=strategy, certificates=pems
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
