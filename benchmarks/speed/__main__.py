"""Time each feature through each interface, against the paper's recipe as a baseline.

    python -m benchmarks.speed PHOTOS [--only features,verdict,...] [--keep DIR] [--release DIR]

PHOTOS is a directory of high-resolution photos of cards. The low-resolution inputs are specimens
with a random seed. A full run takes about an hour on two cores and 12 GB of temporary files.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed import deployment, images, training
from benchmarks.speed.harness import Workspace
from patchid_common.io.console import format_table

BENCHMARKS = {
    "features": images.measure_feature_extraction,
    "verdict": images.measure_verdict_latency,
    "prepare": images.measure_batch_commands,
    "scaling": images.measure_scaling,
    "start-up": training.measure_start_up,
    "simulation": training.measure_simulation,
    "million": training.measure_large_training,
    "release": training.compare_with_release,
    "deployment": deployment.measure_deployment,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", default=",".join(BENCHMARKS), help="default: %(default)s")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="cache the generated inputs here")
    parser.add_argument(
        "--release", type=Path, metavar="DIR", help="a checkout of release 0.2.0 to compare with"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        workspace = Workspace(options.photos, directory, options.release)
        for name in options.only.split(","):
            print(format_table(list(BENCHMARKS[name](workspace))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
