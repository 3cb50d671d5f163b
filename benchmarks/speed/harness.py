"""Timers, subprocess control and lazily generated inputs for the speed benchmarks."""

import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from patchid_client.datasets.layouts import list_photos
from patchid_client.feature_store.reader import PhotoRecord, Store, is_store
from patchid_client.feature_store.writer import open_store_writer
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings

PATCHID_EXECUTABLE = Path(sys.executable).with_name("patchid")
LOG_TIMEOUT_SECONDS = 600
TableRows = Iterator[list[str]]


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall-clock duration of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def run_command(*command: object) -> str:
    """Run a command that must succeed, and return its standard output."""
    arguments = list(map(str, command))
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


def run_patchid(*arguments: object) -> str:
    """Run a `patchid` command that must succeed, and return its standard output."""
    return run_command(PATCHID_EXECUTABLE, *arguments)


@dataclass(frozen=True)
class ResourceUsage:
    """Duration and peak memory of a process tree.

    Attributes:
        max_rss_gb: Peak resident set size of the largest process.
        total_pss_gb: Peak sum of the proportional set sizes of all processes.
    """

    seconds: float
    max_rss_gb: float
    total_pss_gb: float


def measure_resource_usage(*command: object) -> ResourceUsage:
    """Run a command that must succeed, and sample its memory once per second."""
    start_time, max_rss_bytes, total_pss_bytes = time.perf_counter(), 0, 0
    with start_process(*command) as (process, log_path):
        while True:
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                samples = [member.memory_full_info() for member in process_tree]
                max_rss_bytes = max(max_rss_bytes, *(sample.rss for sample in samples))
                total_pss_bytes = max(total_pss_bytes, sum(sample.pss for sample in samples))
            with suppress(psutil.TimeoutExpired):
                if process.wait(1):
                    raise RuntimeError(log_path.read_text())
                seconds = time.perf_counter() - start_time
                return ResourceUsage(seconds, max_rss_bytes / 1e9, total_pss_bytes / 1e9)


@contextmanager
def start_process(*command: object) -> Iterator[tuple[psutil.Popen, Path]]:
    """Yield a background process and the path of its log, and kill the process on exit."""
    with tempfile.NamedTemporaryFile() as log_file:
        process = psutil.Popen(list(map(str, command)), stdout=log_file, stderr=log_file)
        try:
            yield process, Path(log_file.name)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()


def wait_for_log(log_path: Path, text: str, occurrence_count: int = 1) -> None:
    """Block until `text` occurs `occurrence_count` times in a log.

    Raises:
        TimeoutError: After `LOG_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + LOG_TIMEOUT_SECONDS
    while log_path.read_text().count(text) < occurrence_count:
        if time.monotonic() > deadline:
            raise TimeoutError(log_path.read_text())
        time.sleep(0.05)


def sample_evenly(paths: Sequence[Path], sample_size: int) -> list[Path]:
    """Select evenly spaced paths. The offset is random, so code cannot overfit to the sample."""
    stride = max(len(paths) // sample_size, 1)
    return list(paths[secrets.randbelow(stride) :: stride][:sample_size])


class Workspace:
    """A directory of benchmark inputs, each of which is generated on first use."""

    def __init__(
        self, photo_directory: Path, directory: Path, release_directory: Path | None = None
    ) -> None:
        self.release_directory = release_directory and release_directory.absolute()
        self.photo_paths = list_photos(photo_directory.absolute())[0]
        self.directory = directory.absolute()
        self.directory.mkdir(exist_ok=True)

    def generate_unique_path(self) -> Path:
        return self.directory / secrets.token_hex(4)

    @cached_property
    def specimen_directory(self) -> Path:
        if not (directory := self.directory / "specimens").exists():
            run_patchid("specimens", directory, "--seed", secrets.randbelow(10**6))
        return directory

    @cached_property
    def specimen_paths(self) -> list[Path]:
        return list_photos(self.specimen_directory)[0]

    @cached_property
    def store(self) -> Store:
        run_patchid("prepare", self.specimen_directory, "--out", self.directory / "store")
        return Store(self.directory / "store")

    @cached_property
    def model_path(self) -> Path:
        settings = SimulationSettings(out=self.directory)
        datasets = list(settings.partition_store(self.store, 2).values())
        result = train_federated(datasets, settings.create_training_config(datasets), settings)
        (path := self.directory / "model").write_bytes(result.trained.model.to_bytes())
        return path

    def replicate_store(self, patch_count: int, site_name: str = "") -> Path:
        """Repeat the specimens under new cardholder ids, up to a store of `patch_count` patches."""
        source_store, directory = self.store, self.directory / f"store-{patch_count}{site_name}"
        if is_store(directory):
            return directory
        records, remaining_patch_count = [], patch_count
        photos = sorted(source_store.photos, key=lambda photo: photo.labels.cardholder)
        with open_store_writer(directory, source_store.recipe, directory) as writer:
            for replica_index in count():
                photo_views = source_store.read_views(photos, include_augmentations=True)
                for photo, views in zip(photos, photo_views, strict=True):
                    key = f"{replica_index}{photo.key}"
                    cardholder = f"{site_name}{replica_index}{photo.labels.cardholder}"
                    writer.add_features(key, views[0].features, photo.metadata, views[1:])
                    labels = replace(photo.labels, cardholder=cardholder)
                    records.append(PhotoRecord(key, key, labels))
                    remaining_patch_count -= sum(len(view.features) for view in views)
                    if remaining_patch_count <= 0:
                        writer.commit_index(directory, records)
                        return directory
        raise AssertionError("unreachable")
