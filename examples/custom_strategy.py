"""A custom Flower strategy: FedAvg with each site's update clipped to the median update norm.

python examples/custom_strategy.py STORE
"""

import sys

import patchid  # Import before Flower: it disables Flower's telemetry and update checks.

# isort: split
import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg


class ClippedFedAvg(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        self.global_head = arrays["head"].numpy()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        updates = [reply.content["arrays"]["head"].numpy() - self.global_head for reply in replies]
        clip_norm = np.median([np.linalg.norm(update) for update in updates])
        for reply, update in zip(replies, updates, strict=True):
            clipped = update * clip_norm / max(np.linalg.norm(update), clip_norm)
            reply.content["arrays"] = ArrayRecord({"head": Array(self.global_head + clipped)})
        return super().aggregate_train(server_round, replies)


if __name__ == "__main__":
    print(patchid.simulate(sys.argv[1], sites=3, strategy=ClippedFedAvg(), whiten=True, rounds=5))
