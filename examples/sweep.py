"""Sweep the Dirichlet concentration, and print each strategy's patch EER on the test split.

python examples/sweep.py STORE
"""

import sys

import patchid

STRATEGY_OPTIONS = {
    "fedavg": {},
    "FedAvg": {"whiten": True, "rounds": 5},
    "FedMedian": {"whiten": True, "rounds": 5},
}

store = patchid.load_store(sys.argv[1])
if store.synthetic:
    print("Synthetic data: these error rates do not predict performance on real IDs.")
print(f"{'alpha':>6}", *(f"{name:>10}" for name in STRATEGY_OPTIONS))
for alpha in (100, 0.1):
    partition_options = {"sites": 3, "partition": "dirichlet", "alpha": alpha}
    runs = [
        patchid.compare(store, methods=["federated"], strategy=name, **partition_options, **options)
        for name, options in STRATEGY_OPTIONS.items()
    ]
    print(f"{alpha:6}", *(f"{run.results.methods['federated'].patch.eer:10.1%}" for run in runs))
