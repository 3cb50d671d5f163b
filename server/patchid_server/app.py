"""The ServerApp of a deployment, which `patchid server train` runs."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from patchid_common.metrics.scores import sum_unassessed_counts
from patchid_server.algorithms.results import RunResult
from patchid_server.deployment.job import open_job
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.deployment.settings import ServerSettings
from patchid_server.orchestration.run import run_training
from patchid_server.reporting.comparison import compare_models
from patchid_server.reporting.results import MethodResult, Results
from patchid_server.reporting.run_directory import serialize_run, write_run
from patchid_server.reporting.summary import format_results

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train with the grid's sites, write the run directory, and archive the model."""
    settings = ServerSettings.from_config(context.run_config)
    directory = ServerDirectory(settings.directory)
    federation, site_count = directory.load_federation(), len(list(grid.get_node_ids()))
    options = settings.get_reported_options(site_count)
    options |= {"seed": federation.split_seed}
    previous_model = settings.load_previous_model(directory.latest_link, federation.recipe)
    job_options = options | ({"previous": previous_model.id} if previous_model else {})
    with open_job(grid, settings, job_options) as (aggregator, config):
        run_result = run_training(aggregator, config, settings, previous_model)
        model = run_result.trained.model
        results = build_deployment_results(run_result, options, federation.address)
        files = serialize_run(model, results, scores={})
        write_run(settings.out, files)
    directory.archive_run(files, model.id)
    print(format_results(results))


def build_deployment_results(
    run_result: RunResult, options: dict[str, str | int | float | bool], address: str
) -> Results:
    """Build `results.json` from aggregates. Fields that need pooled scores keep their defaults."""
    metadata, evaluation = run_result.trained.model.description, run_result.test
    method = MethodResult(
        patch=evaluation.patch,
        document=evaluation.document,
        exchanges=run_result.round_count,
        bytes=run_result.byte_count,
        strategy=metadata.strategy,
        algorithm=metadata.algorithm,
        penalty=metadata.penalty,
    )
    evaluations = [run_result.previous, evaluation] if run_result.previous else []
    return Results(
        model=run_result.trained.model.id,
        origin=metadata.origin,
        input=address,
        compared=compare_models(evaluations, run_result.trained.config.split),
        synthetic=metadata.synthetic,
        methods={"federated": method},
        settings=options,
        recipe=metadata.recipe,
        privacy=metadata.privacy,
        changed=evaluation.augmented,
        cannot_assess=sum_unassessed_counts(evaluation.unassessed),
    )
