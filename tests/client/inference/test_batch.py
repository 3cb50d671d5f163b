"""Batch scoring through `patchid score`."""

import csv
import io
import json
import shutil

import pytest

from patchid_client.datasets.inputs import read_input
from patchid_client.datasets.manifest import write_manifest
from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST
from patchid_common.protocol.config import TrainingConfig


def parse_csv(output):
    return list(csv.DictReader(io.StringIO(output)))


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_cli_and_detector_reproduce_training_run_scores(
    run_cli,
    specimen_directory,
    specimen_store,
    specimen_run,
    model_file,
    detector,
    tmp_path,
    caplog,
):
    store, split_rule = Store(specimen_store), detector.model.description.origin.split
    dataset = FeatureDataset(store, store.photos)
    cardholders = {photo.labels.cardholder for photo in dataset.get_split_photos(TEST, split_rule)}
    all_entries, _ = read_input(specimen_directory)
    entries = [entry for entry in all_entries if entry.labels.cardholder in cardholders]
    write_manifest(tmp_path / "test.csv", entries)

    output = run_cli("score", model_file, tmp_path / "test.csv", "--csv")
    scores = [float(row["score"]) for row in parse_csv(output)]
    detector_scores = [detector.score(entry.path).score for entry in entries]
    assert scores == pytest.approx(detector_scores, abs=1e-6)
    config = TrainingConfig(recipe=store.recipe, species=store.species, split=split_rule)
    (patch_scores,) = dataset.compute_scores(TEST, config, detector.model.head[None])
    assert sorted(scores) == pytest.approx(sorted(patch_scores.fuse_patches().values), abs=1e-6)

    (tmp_path / "scores.csv").write_text(output)
    evaluation = json.loads(run_cli("evaluate", tmp_path / "scores.csv", "--json"))
    assert "ignored the column" not in caplog.text
    results = json.loads((specimen_run / "results.json").read_text())
    expected_metrics = results["methods"]["federated"]["document"]
    for metric in ("eer", "threshold", "bpcer", "apcer_worst"):
        assert evaluation["document"][metric] == expected_metrics[metric]
    assert evaluation["cannot_assess"] == results["cannot_assess"]
    assert results["cannot_assess"]["attack"] == {"count": 0, "photos": len(entries) // 2}


def test_score_continues_after_corrupt_files_and_escapes_names(
    run_cli, model_file, bona_fide_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jpeg_bytes = bona_fide_path.read_bytes()
    contents = {
        "=cmd|' calc'!A0.jpg": jpeg_bytes,
        "cut.jpg": jpeg_bytes[:9000],
        "empty.png": b"",
        "line\nbreak\x1b[2J.jpg": b"text",
        "no suffix": jpeg_bytes,
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    names = list(contents)

    results = parse_json_lines(run_cli("score", model_file, ".", "--json"))
    assert [result["path"] for result in results] == names
    assert [result["verdict"] for result in results] == ["real", *["cannot-assess"] * 3, "real"]
    assert all(result["synthetic"] and result["reason"] for result in results)
    assert results[1]["score"] is None
    rows = parse_csv(run_cli("score", model_file, *names[:4], "--csv"))
    assert rows[0]["path"] == f"'{names[0]}"
    table = run_cli("score", model_file, *names[2:4])
    assert "synthetic" in table
    assert "\x1b" not in table
    assert len(table.splitlines()) == 3


def test_memory_error_during_anonymization_gives_too_large(
    run_cli, model_file, bona_fide_path, monkeypatch
):
    def raise_memory_error(*arguments, **keywords):
        raise MemoryError

    monkeypatch.setattr(
        "patchid_client.anonymization.anonymizer._create_card_crop", raise_memory_error
    )
    assert json.loads(run_cli("score", model_file, bona_fide_path, "--json"))["code"] == "too-large"


def test_score_rejects_invalid_arguments(
    run_cli_expect_error, model_file, specimen_store, bona_fide_path, tmp_path
):
    arguments_by_code = {
        "file-not-found": (model_file, tmp_path / "typo.jpg"),
        "no-photos": (model_file, tmp_path),
        "model-invalid": (bona_fide_path, bona_fide_path),
        "model-not-found": (tmp_path, bona_fide_path),
        "directory-not-empty": (model_file, bona_fide_path, "--heatmap", bona_fide_path.parent),
        "threshold-invalid": (model_file, bona_fide_path, "--threshold", "nan"),
        "split-needs-store": (model_file, bona_fide_path, "--split", "test"),
        "store-has-no-pixels": (model_file, bona_fide_path, specimen_store),
    }
    for expected_code, arguments in arguments_by_code.items():
        assert run_cli_expect_error("score", *arguments).code == expected_code


@pytest.mark.parametrize("max_bpcer", ["0", "0%", "1"])
def test_score_and_serve_reject_out_of_range_max_bpcer(
    run_cli_expect_error, model_file, bona_fide_path, max_bpcer
):
    for arguments in (("score", model_file, bona_fide_path), ("serve", model_file, "--port", 0)):
        error = run_cli_expect_error(*arguments, "--max-bpcer", max_bpcer)
        assert error.code == "max-bpcer-invalid"


def test_unsupported_max_bpcer_reports_required_cardholder_count(
    run_cli_expect_error, model_file, bona_fide_path
):
    error = run_cli_expect_error("score", model_file, bona_fide_path, "--max-bpcer", "1%")
    assert error.code == "validation-too-small"
    assert "299" in str(error)


def test_score_accepts_all_prepare_input_formats(
    run_cli, model_file, bona_fide_path, attack_path, tmp_path
):
    shutil.copy(bona_fide_path, tmp_path / "real.jpg")
    shutil.copy(attack_path, tmp_path / "fake.jpg")
    manifest = "path,label,cardholder\nfake.jpg,fake,ann\nreal.jpg,real,ann\n"
    (tmp_path / "manifest.csv").write_text(manifest)
    for name in ("list.tsv", "list.txt"):
        (tmp_path / name).write_text(manifest.replace(",", "\t"))

    def score_source(source):
        rows = parse_csv(run_cli("score", model_file, source, "--csv"))
        return sorted((row["label"], row["verdict"], round(float(row["score"]), 4)) for row in rows)

    expected = score_source(tmp_path / "manifest.csv")
    assert [row[:2] for row in expected] == [("fake", "fake"), ("real", "real")]
    for source in (tmp_path, tmp_path / "list.tsv", tmp_path / "list.txt"):
        assert score_source(source) == expected
    run_cli("export", tmp_path, "--out", tmp_path / "export", "--max-patches", 24)
    assert score_source(tmp_path / "export") == expected


def test_store_results_match_photo_results(run_cli, model_file, specimen_store, specimen_directory):
    store_results = parse_json_lines(run_cli("score", model_file, specimen_store, "--json"))
    assert len(store_results) == len(list(specimen_directory.rglob("*.jpg")))
    sampled_results = store_results[::23]
    paths = [specimen_directory / result["path"] for result in sampled_results]
    photo_results = parse_json_lines(run_cli("score", model_file, *paths, "--json"))
    for actual, expected in zip(sampled_results, photo_results, strict=True):
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)
        assert (actual["code"], actual["capture"]) == (expected["code"], expected["capture"])
