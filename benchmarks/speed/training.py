"""Benchmarks of start-up, simulation and training, and their comparison with release 0.2.0."""

import os
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.speed.harness import (
    PATCHID_EXECUTABLE,
    TableRows,
    Workspace,
    measure_resource_usage,
    measure_seconds,
    run_command,
)

RELEASE_REPEAT_COUNT = 3

# Runs the server and the four sites of one training in a single process.
TRAINING_SCRIPT = """
import sys
from patchid_client.feature_store.reader import Store
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings
settings = SimulationSettings(store=sys.argv[1], out="")
datasets = list(settings.partition_store(Store(settings.store), 4).values())
train_federated(datasets, settings.create_training_config(datasets), settings)
"""

# The next two scripts run in the checkout of release 0.2.0, so they use that release's names.
RELEASE_TRAINING_SCRIPT_QUERY = "from benchmarks.speed.training import TRAIN; print(TRAIN)"

# The installed `patchid` executable belongs to the current code, so the script bypasses it.
RELEASE_STORE_SCRIPT = """
import sys
from pathlib import Path
from benchmarks.speed import workbench
run_command = workbench.run
workbench.run = lambda _, *args: run_command(sys.executable, "-m", "patchid_common", *args)
workspace = workbench.Workbench(Path(sys.argv[1]), Path(sys.argv[2]))
print(workspace.repeated(int(sys.argv[3])) if sys.argv[3:] else workspace.store.folder)
"""


def measure_start_up(workspace: Workspace) -> TableRows:
    """Measure the commands that need no backbone, and check whether they import torch."""

    def write_score_file(row_count: int) -> Path:
        lines = (
            f"{('real', 'fake')[index % 2]},{(index * 0.618) % 1 + index % 2 / 2}"
            for index in range(row_count)
        )
        (path := workspace.generate_unique_path()).write_text("\n".join(["label,score", *lines]))
        return path

    commands: dict[str, tuple[object, ...]] = {
        "import numpy": ("-c", "import numpy"),
        "patchid --help": (PATCHID_EXECUTABLE, "--help"),
        "evaluate, 100 rows": (PATCHID_EXECUTABLE, "evaluate", write_score_file(100)),
        "evaluate, 1,000,000 rows": (PATCHID_EXECUTABLE, "evaluate", write_score_file(10**6)),
    }
    yield ["Start-up", "Seconds", "Imports torch"]
    redirect_stderr = "bash", "-c", '"$@" 2>&1', "-"
    for name, arguments in commands.items():
        seconds = measure_seconds(partial(run_command, sys.executable, *arguments), 7)
        import_log = run_command(*redirect_stderr, sys.executable, "-X", "importtime", *arguments)
        yield [name, f"{seconds:.3f}", "yes" if " torch\n" in import_log else "no"]


def measure_simulation(workspace: Workspace) -> TableRows:
    """Measure `compare` and `simulate`, which by default runs `flwr run` on a private SuperLink."""

    def measure_command(command: str, patch_count: int, *options: str) -> list[str]:
        paths = workspace.replicate_store(patch_count), "--out", workspace.generate_unique_path()
        usage = measure_resource_usage(PATCHID_EXECUTABLE, command, *paths, *options)
        label = " ".join([command, *options])
        return [label, f"{patch_count:,}", f"{usage.seconds:.0f}", f"{usage.total_pss_gb:.1f}"]

    yield ["Simulation, four sites", "Patches", "Seconds", "Peak GB, all processes"]
    for options in ((), ("--in-process",), ("--secure-aggregation",), ("--epsilon", "4")):
        for patch_count in (10**4, 10**5):
            yield measure_command("simulate", patch_count, *options)
    yield measure_command("compare", 10**4)


def measure_large_training(workspace: Workspace) -> TableRows:
    """Measure in-process training on up to a million patches."""
    yield ["Training, in one process", "Seconds", "Peak GB"]
    for patch_count in (10**5, 10**6):
        store_directory = workspace.replicate_store(patch_count)
        usage = measure_resource_usage(sys.executable, "-c", TRAINING_SCRIPT, store_directory)
        yield [f"{patch_count:,} patches", f"{usage.seconds:.1f}", f"{usage.max_rss_gb:.2f}"]


def compare_with_release(workspace: Workspace) -> TableRows:
    """Time the current code and release 0.2.0 alternately, on stores that the release writes."""
    if not (checkout := workspace.release_directory):
        yield ["Release comparison skipped: --release is not set."]
        return
    source_roots = ("api", "common", "client", "server", "simulations")
    python_path = os.pathsep.join(str(checkout / root) for root in source_roots)
    release_python = "env", "-C", checkout, f"PYTHONPATH={python_path}", sys.executable

    def create_store(*patch_count: int) -> Path:
        arguments = workspace.photo_paths[0].parent, workspace.directory / "release", *patch_count
        return Path(run_command(*release_python, "-c", RELEASE_STORE_SCRIPT, *arguments).strip())

    def time_command(*arguments: object) -> list[tuple[float, float]]:
        def time_once(*executable: object) -> float:
            output_option = "--out", workspace.generate_unique_path()
            return measure_seconds(partial(run_command, *executable, *arguments, *output_option))

        return [
            (
                time_once(sys.executable, "-m", "patchid"),
                time_once(*release_python, "-m", "patchid_common"),
            )
            for _ in range(RELEASE_REPEAT_COUNT)
        ]

    def format_row(label: str, timings: list[tuple[float, float]], peak_gb: str = "") -> list[str]:
        current_seconds, release_seconds = map(median, zip(*timings, strict=True))
        values = current_seconds, release_seconds, release_seconds / current_seconds
        return [label, *(f"{value:.1f}" for value in values), peak_gb]

    yield ["Four sites", "Seconds", "Release 0.2.0", "Speedup", "Peak GB"]
    yield format_row("compare, 160 photos", time_command("compare", create_store()))
    small_store = create_store(10**4)
    yield format_row("simulate, 10,000 patches", time_command("simulate", small_store))
    yield format_row("simulate --in-process", time_command("simulate", small_store, "--in-process"))

    large_store = create_store(10**6)
    release_script = run_command(*release_python, "-c", RELEASE_TRAINING_SCRIPT_QUERY)
    commands = (sys.executable, "-c", TRAINING_SCRIPT), (*release_python, "-c", release_script)
    usages = [
        [measure_resource_usage(*command, large_store) for command in commands]
        for _ in range(RELEASE_REPEAT_COUNT)
    ]
    timings = [(current.seconds, release.seconds) for current, release in usages]
    peak_gb = max(current.max_rss_gb for current, _ in usages)
    yield format_row("1,000,000 patches", timings, f"{peak_gb:.2f}")
