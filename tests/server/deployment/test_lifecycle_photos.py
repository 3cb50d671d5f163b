"""Deployment workflows that prepare photos: joining, and a federation's life after an upgrade."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from deployed import TRAINING_TIMEOUT_SECONDS, CliProcess, find_free_port, wait_until
from patchid_client.feature_store.reader import Store
from patchid_client.node.site_directory import SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TRAIN
from patchid_common.model.model_file import Model
from patchid_common.protocol.federation_file import FederationFile
from patchid_simulations.synthetic.dataset import SpecimenSettings, write_specimens

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released/0.1.0"


def test_site_prepares_photos_with_federation_recipe(
    run_cli, run_cli_expect_error, specimen_directory, tmp_path
):
    header, *rows = (specimen_directory / "manifest.csv").read_text().splitlines()

    def write_manifest(photo_count):
        manifest_path = tmp_path / "manifest.csv"
        absolute_rows = [f"{specimen_directory}/{row}" for row in rows[:photo_count]]
        manifest_path.write_text("\n".join([header, *absolute_rows]))
        return manifest_path

    run_cli("server", "init", tmp_path / "server", "--address", "a:1", "--max-patches", 3)
    site_path, federation_path = tmp_path / "site", tmp_path / "server/federation.toml"
    run_cli("client", "init", site_path, federation_path, write_manifest(2), "--min-cardholders", 1)
    prepare = "client", "prepare", site_path
    assert "1 added, 2 unchanged" in run_cli(*prepare, write_manifest(3))
    assert run_cli_expect_error(*prepare, write_manifest(1)).code == "update-erases-majority"
    assert [photo.patch_count for photo in SiteDirectory(site_path).dataset.photos] == [3, 3, 3]
    assert "2 erased" in run_cli(*prepare, write_manifest(1), "--erase")


@pytest.fixture
def start_process(tmp_path, monkeypatch):
    """Start commands in a duplicate of the 0.1.0 deployment, with per-site stores and no budget."""
    monkeypatch.chdir(shutil.copytree(RELEASED_DIRECTORY, tmp_path / "files"))
    port, processes = find_free_port(), []
    for directory in map(Path, ("server", "bank", "lab")):
        federation_path = directory / "federation.toml"
        federation_path.write_text(federation_path.read_text().replace(":9092", f":{port}"))
        if (policy_path := directory / "policy.toml").exists():
            shutil.copytree("store", directory / "store")
            policy = policy_path.read_text().replace("../", "").replace("budget = 3.0", "")
            policy_path.write_text(policy)

    def start_process(*arguments):
        processes.append(CliProcess(tmp_path / f"{len(processes)}.log", *arguments))
        return processes[-1]

    yield start_process
    for process in processes:
        process.stop()


def wait_for_run(training, run_name):
    """Return the model and the parsed `results.json` of a successful training process."""
    assert training.wait(TRAINING_TIMEOUT_SECONDS) == 0, training.output
    return Model.load(Path(run_name)), json.loads(Path(run_name, "results.json").read_text())


def write_batch(directory_name, seed):
    write_specimens(Path(directory_name), SpecimenSettings(cardholders=5, seed=seed))
    return directory_name


def get_model_ids(comparisons):
    return [comparison["model"] for comparison in comparisons]


@pytest.mark.slow
def test_upgraded_federation_handles_erasure_enrolment_and_site_loss(start_process, run_cli):
    def get_site_statuses():
        return json.loads(run_cli("server", "status", "server", "--json"))["sites"].values()

    # The first training run after the upgrade is compared with the released model.
    server = start_process("server", "start", "server")
    sites = {name: start_process("client", "start", name) for name in ("bank", "lab")}
    released_model = Model.load(Path("run"))
    training = start_process("server", "train", "server", "--out", "first", "--previous", "run")
    first_model, results = wait_for_run(training, "first")
    assert get_model_ids(results["compared"]) == [released_model.id, first_model.id]
    assert f"Possible leakage: {released_model.id}" in training.output
    for name, site in sites.items():
        site.wait_for_log(f"{first_model.id}: ")
        assert Model.load(Path(name, "latest")).id == first_model.id

    # While its SuperNode runs, the bank adds a batch, deletes the photos, and erases a cardholder.
    batch = write_batch("bank-batch", 21)
    assert "17 cardholders" in run_cli("prepare", batch, "--out", "bank", "--add")
    shutil.rmtree(batch)
    store, split_rule = Store(Path("bank/store")), first_model.description.origin.split
    original_dataset = FeatureDataset(store, store.photos).restrict_to_revision(0)
    cardholder = original_dataset.get_split_photos(TRAIN, split_rule)[0].labels.cardholder
    erase_output = run_cli("erase", "bank", "--cardholder", cardholder)
    assert f"{first_model.id}   was trained on them" in erase_output
    assert "16 cardholders" in erase_output.splitlines()[-1]

    # A third site joins and all sites accept a quorum. Only two files are transferred manually.
    batch = write_batch("exchange-batch", 22)
    run_cli("client", "init", "exchange", "server/federation.toml", batch, "--min-cardholders", 5)
    run_cli("server", "enrol", "server", "exchange/public-key.txt")
    run_cli("server", "quorum", "server", 2)
    sites["exchange"] = start_process("client", "start", "exchange")
    wait_until(
        lambda: all(site["online"] and site["accepted"] is False for site in get_site_statuses())
    )
    fingerprint = FederationFile.load(Path("server/federation.toml")).fingerprint
    for name in sites:
        run_cli("client", "accept", name, "--fingerprint", fingerprint)
    wait_until(lambda: all(site["accepted"] for site in get_site_statuses()))

    # The lab is lost during the second training run, which restarts without it.
    sites["lab"].send_signal(signal.SIGSTOP)
    training = start_process("server", "train", "server", "--out", "second", "--wait", 1)
    training.wait_for_round(1)
    sites["lab"].stop()
    second_model, results = wait_for_run(training, "second")
    assert "Site lab was lost" in training.output
    assert "lab disconnected" in server.output
    assert second_model.description.origin.roster == ("bank", "exchange")
    stored_count = sum(len(Store(Path(name, "store")).photos) for name in ("bank", "exchange"))
    assert 0 < sum(map(sum, second_model.description.photos.values())) < stored_count
    assert "Withheld: " in run_cli("client", "status", "bank")
    assert get_model_ids(results["compared"]) == [first_model.id, second_model.id]
    for name, model in (("bank", second_model), ("exchange", second_model), ("lab", first_model)):
        assert Model.load(Path(name, "latest")).id == model.id
    assert Model.load(Path("bank/models", first_model.id)).id == first_model.id

    evaluation = start_process(
        "server", "evaluate", "server", "run", "first", "second", "--wait", 0, "--json"
    )
    assert evaluation.wait(TRAINING_TIMEOUT_SECONDS) == 0, evaluation.output
    comparisons = json.loads(evaluation.output[evaluation.output.index("{") :])["models"]
    assert get_model_ids(comparisons) == [released_model.id, first_model.id, second_model.id]
    assert comparisons[1]["document"] == results["compared"][0]["document"]
    assert comparisons[2]["against_first"] is not None
