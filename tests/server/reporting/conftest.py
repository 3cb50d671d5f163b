"""Results for the report tests, which are computed once per session."""

from dataclasses import replace

import pytest

import patchid
from local_federation import LocalFederation
from patchid_client.feature_store.reader import Store
from patchid_client.feature_store.writer import open_store_writer
from patchid_server.app import build_deployment_results
from patchid_server.orchestration.run import run_training
from patchid_server.orchestration.settings import TrainingSettings
from stores import create_gaussian_store

LONG_NAME = "zentralgenossenschaftsbankaktiengesellschaftniederlassungsuedwest"
ALL_METHODS = (
    "centralized,at-home,alone,unseen-sites,unseen-species,fedavg-adam,fedprox,fedadam,"
    "newton,FedTrimmedAvg(beta=0.3,fraction_train=1.0)"
)


@pytest.fixture(scope="session")
def results_by_scenario(tmp_path_factory):
    """Results of a full comparison, a private run and a deployment, all with long names."""
    directory = tmp_path_factory.mktemp("report")
    species = "", "print", LONG_NAME[:40]
    store = create_gaussian_store(directory / "store", cardholder_count=45, species=species)
    site_names = {"branch-0": LONG_NAME, "branch-1": "a bank with a long name, of many words"}
    with open_store_writer(store.directory, store.recipe, store.directory) as writer:
        records = [
            record._replace(
                labels=replace(record.labels, site=site_names.get(record.labels.site, "lab"))
            )
            for record in writer.list_records()
        ]
        writer.commit_index(store.directory, records)
    store = Store(store.directory)

    federation, settings = LocalFederation(directory, store), TrainingSettings(rounds=2)
    aggregator, previous_model = (
        federation.create_aggregator(),
        federation.train(settings).trained.model,
    )
    run_result = run_training(aggregator, federation.config, settings, previous_model)
    options = settings.get_reported_options(3)
    comparison = patchid.compare(store, partition="by-site", methods=ALL_METHODS, rounds=4)
    return {
        "comparison": comparison.results,
        "private": patchid.simulate(store, epsilon=8, rounds=2).results,
        "deployment": build_deployment_results(run_result, options, f"{LONG_NAME}.org:443"),
    }
