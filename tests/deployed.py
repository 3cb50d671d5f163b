"""A federation of real processes on the loopback interface, set up with the documented commands."""

import math
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from patchid.cli import main
from patchid_client.training.dataset import FeatureDataset
from patchid_common.model.model_file import Model
from patchid_common.protocol.federation_file import FederationFile
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.partitioning import partition_photos
from patchid_simulations.runtime.in_process import train_federated
from stores import create_subset_store, create_training_config

PATCHID_EXECUTABLE = Path(sys.executable).with_name("patchid")
SITE_NAMES = ("bank", "exchange", "lab")
TRAINING_TIMEOUT_SECONDS = 120


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_command(*arguments):
    """Run a `patchid` command in this process, and assert that it succeeds."""
    assert main([str(argument) for argument in arguments]) == 0


def wait_until(condition, timeout_seconds=90):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.01)
    return result


class CliProcess(subprocess.Popen):
    """A `patchid` subprocess without proxy variables. Its stdout and stderr go to `log_path`."""

    def __init__(self, log_path, *arguments, thread_count=1, **variables):
        self.log_path = log_path
        environment = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        }
        with log_path.open("w") as log_file:
            super().__init__(
                [PATCHID_EXECUTABLE, *map(str, arguments)],
                stdout=log_file,
                stderr=log_file,
                env=environment | {"OPENBLAS_NUM_THREADS": str(thread_count)} | variables,
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_for_log(self, text, count=1):
        """Wait for `count` occurrences of `text`. Fail immediately if the process exits first."""

        def is_logged():
            has_exited = self.poll() is not None
            has_text = self.output.count(text) >= count
            assert has_text or not has_exited, self.output
            return has_text

        wait_until(is_logged)

    def wait_for_round(self, round_number):
        """Wait until `patchid server train` starts the given communication round."""
        self.wait_for_log(f"Round {round_number} ")

    def stop(self):
        self.kill()
        self.wait()


class DeploymentFixture:
    """A server directory and three site directories, each site with a third of `store`.

    `marker` is prefixed to the sites' store paths and photo names, so that tests can detect leaks.
    """

    def __init__(self, directory, store, *site_options, marker="", port=None):
        self.directory, self.store, self.port = directory, store, port or find_free_port()
        self.server_directory = directory / "server"
        self.federation_path = self.server_directory / "federation.toml"
        self.processes, self.thread_count = [], 1
        run_command("server", "init", self.server_directory, "--address", f"127.0.0.1:{self.port}")
        federation = self.load_federation().model_copy(update={"recipe": store.recipe})
        federation.save(self.federation_path)
        self.stores = {}
        partitions = partition_photos(store.photos, "iid", 3, 0).values()
        for name, photos in zip(SITE_NAMES, partitions, strict=True):
            store_directory = directory / f"{marker}{name}-store"
            self.stores[name] = create_subset_store(
                photos, store, store_directory, f"{marker}{{}}".format
            )
            arguments = self.federation_path, store_directory, "--min-cardholders", 3, *site_options
            run_command("client", "init", directory / name, *arguments)
            key_path = directory / name / "public-key.txt"
            run_command("server", "enrol", self.server_directory, key_path)
        self.accept_federation()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for process in self.processes:
            process.stop()

    def load_federation(self):
        return FederationFile.load(self.federation_path)

    def accept_federation(self, site_names=SITE_NAMES):
        arguments = self.federation_path, "--fingerprint", self.load_federation().fingerprint
        for name in site_names:
            run_command("client", "accept", self.directory / name, *arguments)

    def start_process(self, *arguments, **variables):
        log_path = self.directory / f"{len(self.processes)}.log"
        process = CliProcess(log_path, *arguments, thread_count=self.thread_count, **variables)
        self.processes.append(process)
        return process

    def start_server(self, *options):
        self.server = self.start_process("server", "start", self.server_directory, *options)
        return self.server

    def start_site(self, name):
        return self.start_process("client", "start", self.directory / name)

    def start_all(self, *server_options):
        """Start the server and the sites, and wait until all sites are connected."""
        self.start_server(*server_options)
        self.sites = {name: self.start_site(name) for name in SITE_NAMES}
        for site in self.sites.values():
            site.wait_for_log("Connected to")
        return self

    def get_train_arguments(self, *options, run_name="run"):
        run_directory = self.directory / run_name
        return "server", "train", self.server_directory, "--out", run_directory, *options

    def start_training(self, *options, run_name="run"):
        return self.start_process(*self.get_train_arguments(*options, run_name=run_name))

    def wait_for_model(self, training, run_name="run"):
        assert training.wait(TRAINING_TIMEOUT_SECONDS) == 0, training.output
        return Model.load(self.directory / run_name / "model.safetensors")

    def train_expect_error(self, run_cli_expect_error, *options):
        """Train in this process, assert that no output is written, and return the error."""
        error = run_cli_expect_error(*self.get_train_arguments(*options, run_name="failed"))
        assert not (self.directory / "failed").exists()
        return error

    def train_in_simulation(self, **settings):
        """Return the model that an in-process simulation trains on the same stores."""
        datasets = [FeatureDataset(store, store.photos) for store in self.stores.values()]
        config = create_training_config(self.store, draws=1)
        return train_federated(datasets, config, TrainingSettings(**settings)).trained.model


class ThrottlingProxy:
    """A TCP proxy between the sites and the server that can limit bandwidth or drop connections.

    Attributes:
        upload_quota_bytes: The bytes that may still be sent to the server. Once the quota is
            exhausted, all connections are dropped.
        bits_per_second: The total bandwidth of all connections, in each direction.
    """

    def __init__(self, server_port):
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.upload_quota_bytes = self.bits_per_second = math.inf
        self._upload_lock, self._download_lock = threading.Lock(), threading.Lock()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                site_socket, _ = self._listener.accept()
                server_socket = socket.socket()
                if server_socket.connect_ex(("127.0.0.1", self._server_port)):
                    site_socket.close()
                    continue
                for args in (
                    (site_socket, server_socket, True),
                    (server_socket, site_socket, False),
                ):
                    threading.Thread(target=self._forward_data, args=args, daemon=True).start()

    def _forward_data(self, source, destination, is_upload):
        with source, suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (chunk := source.recv(2**14)) and self.upload_quota_bytes > 0:
                if is_upload:
                    self.upload_quota_bytes -= len(chunk)
                with self._upload_lock if is_upload else self._download_lock:
                    time.sleep(8 * len(chunk) / self.bits_per_second)  # Transmission delay.
                destination.sendall(chunk)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
