import json
import re

import numpy as np
import pytest

VALID_CSV = """label,score,attack,document,cardholder
real,0.1,,d1,ann
real,0.7,,d1,ann
real,0.3,,d2,bo
fake,0.6,print,d3,ann
fake,0.8,print,d3,ann
fake,0.35,screen,d4,bo
"""
CSV_VARIANTS = {
    "bom and crlf": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "semicolons and decimal commas": VALID_CSV.replace(",", ";").replace(".", ","),
    "tabs": VALID_CSV.replace(",", "\t"),
    "upper case": VALID_CSV.upper(),
    "title and blank rows": "Scores, March\n\n" + VALID_CSV.replace("\nfake", "\n,,,,\n\nfake"),
    "label synonyms": VALID_CSV.replace("real", "Bona Fide").replace("fake", "attack"),
    "padded": VALID_CSV.replace(",", " , "),
    "mixed case in ids": VALID_CSV.replace("d3,ann", "d3,Ann", 1),
}


@pytest.fixture
def write_score_file(tmp_path):
    def write_text(text):
        (path := tmp_path / "scores.csv").write_bytes(text.encode())
        return path

    return write_text


@pytest.fixture
def evaluate_text(run_cli, write_score_file):
    """Return a function that evaluates CSV text and parses the JSON output."""

    def run_evaluate(text, *arguments):
        return json.loads(run_cli("evaluate", write_score_file(text), "--json", *arguments))

    return run_evaluate


def test_document_score_is_mean_of_patch_scores(evaluate_text):
    result = evaluate_text(VALID_CSV, "--threshold", 0.39)
    assert result["patch"]["eer"] == pytest.approx(1 / 3)
    assert result["document"]["eer"] == 0.5
    assert result["document"]["bpcer"]["value"] == 0.5
    assert result["document"]["apcer"]["screen"]["value"] == 1
    assert result["resampled"] == "cardholders"


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_identical_result(evaluate_text, variant):
    assert evaluate_text(CSV_VARIANTS[variant]) == evaluate_text(VALID_CSV)


def test_rows_are_documents_without_document_column(evaluate_text):
    result = evaluate_text("score,label\n1,real\n5,fake\n")
    assert result["patch"] is None
    assert result["document"]["eer"] == 0


def test_evaluate_uses_verdicts_and_threshold_from_file(evaluate_text):
    rows = ["real,0.1,real", "real,0.45,fake", "fake,0.8,fake", "fake,0.9,fake"]
    with_threshold = "\n".join(["label,score,verdict,threshold", *(f"{row},0.4" for row in rows)])
    without_threshold = "\n".join(["label,score,verdict", *rows])
    for text in (with_threshold, without_threshold):
        result = evaluate_text(text)
        assert result["document"]["bpcer"]["value"] == 0.5
        assert result["verdicts"]["bona_fide"] == {"real": 1, "fake": 1, "cannot-assess": 0}
    assert evaluate_text(with_threshold)["document"]["threshold"] == 0.4


@pytest.mark.parametrize("seed", range(8))
def test_printed_threshold_reproduces_rates(run_cli, write_score_file, seed):
    values = 0.123456 + np.random.default_rng(seed).integers(0, 4, 20) * 1e-9
    rows = (f"{('real', 'fake')[index % 2]},{value}\n" for index, value in enumerate(values))
    path = write_score_file("label,score\n" + "".join(rows))
    table = run_cli("evaluate", path).partition("\n\n")[0]
    (threshold,) = re.findall(r"Threshold +(\S+)", table)
    assert run_cli("evaluate", path, "--threshold", threshold).startswith(table)


def test_evaluate_uses_median_of_fold_thresholds(run_cli, write_score_file, evaluate_text):
    text = "label,score,threshold\nreal,0.5,0.3\nfake,0.9,0.4\nreal,0.1,0.45\n"
    assert "3 thresholds" in run_cli("evaluate", write_score_file(text))
    assert evaluate_text(text)["document"]["bpcer"]["value"] == 0.5


def test_output_escapes_control_characters_in_species(run_cli, write_score_file):
    path = write_score_file(VALID_CSV.replace("print", "\x1b[2J"))
    assert "\x1b" not in run_cli("evaluate", path)


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_details"),
    [
        (VALID_CSV.replace("real,0.3", "reel,0.3"), "label-invalid", ["row 4", "'reel'"]),
        (VALID_CSV.replace("real,0.3", "0,0.3"), "label-invalid", ["row 4", "'0'"]),
        (VALID_CSV.replace("0.3,", "nan,"), "number-invalid", ["row 4", "'nan'"]),
        (VALID_CSV.replace("0.3,", '"1,300",'), "decimal-separators-mixed", []),
        (VALID_CSV.replace("0.3,", "0,3,"), "too-many-cells", ["row 4"]),
        (VALID_CSV.replace("d3", "d1"), "document-inconsistent", ["row 5", "'d1'"]),
        (VALID_CSV.replace("d2,bo", "d2,"), "column-incomplete", ["row 4", "cardholder"]),
        (VALID_CSV.replace("0.3,,", "0.3,print,"), "label-conflict", ["'print'"]),
        (VALID_CSV.replace("attack,", "score,"), "column-duplicate", []),
        (VALID_CSV.replace("d2", '"d2'), "csv-invalid", []),
        ('label,score\nreal,999\nfake,"1,234"\n', "decimal-separator-ambiguous", []),
        ("label,score\n", "scores-missing", []),
        ("label,score\nreal,1\n", "class-missing", []),
        ("", "header-missing", []),
    ],
)
def test_evaluate_rejects_invalid_file(
    run_cli_expect_error, write_score_file, text, expected_code, expected_details
):
    error = run_cli_expect_error("evaluate", write_score_file(text))
    assert error.code == expected_code
    assert all(detail in str(error) for detail in expected_details)


def test_evaluate_reports_missing_file(run_cli_expect_error, tmp_path):
    error = run_cli_expect_error("evaluate", tmp_path / "absent.csv")
    assert error.code == "os-error"
    assert "absent.csv" in str(error)


def test_evaluate_rejects_corrupt_workbook(run_cli_expect_error, tmp_path):
    (path := tmp_path / "scores.xlsx").write_text(VALID_CSV)
    assert run_cli_expect_error("evaluate", path).code == "workbook-unreadable"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_evaluate_decodes_excel_encodings(run_cli, write_score_file, tmp_path, encoding):
    text = VALID_CSV.replace("screen", "écran à 9 €").replace(",", "\t")
    (path := tmp_path / "excel.txt").write_bytes(text.encode(encoding))
    assert run_cli("evaluate", path) == run_cli("evaluate", write_score_file(text))


def test_evaluate_warns_only_about_inverted_scores(evaluate_text, caplog):
    evaluate_text("label,score\nreal,0.1\nfake,0.9\n")
    assert not caplog.records
    assert evaluate_text("label,score\nreal,0.9\nfake,0.1\n")["document"]["eer"] == 1
    assert [record.code for record in caplog.records] == ["scores-inverted"]


def test_evaluate_skips_unlabelled_verdicts(evaluate_text, caplog):
    text = "path,verdict,score,label\na,real,0.1,real\nb,fake,0.9,fake\n"
    assert evaluate_text(text + "c,fake,0.8,\nd,cannot-assess,,\n") == evaluate_text(text)
    assert "rows-unlabelled" in [record.code for record in caplog.records]


def test_verdicts_without_cardholder_are_resampled_separately(evaluate_text, caplog):
    rows = "real,0.1,real,\nreal,0.2,real,ann\nfake,0.9,fake,ann\nfake,0.8,fake,\n"
    result = evaluate_text("verdict,score,label,cardholder\n" + rows)
    assert result["document"]["cardholders"] == 3
    assert [record.code for record in caplog.records] == ["cardholders-incomplete"]


@pytest.mark.parametrize(("verdict", "score"), [("fake", 0.9), ("cannot-assess", "")])
def test_evaluate_counts_verdicts_of_single_class(
    run_cli, write_score_file, evaluate_text, verdict, score
):
    text = f"verdict,score,label\n{verdict},{score},fake\n"
    result = evaluate_text(text)
    assert result["document"] is None
    assert result["verdicts"]["attack"][verdict] == 1
    assert "EER" not in run_cli("evaluate", write_score_file(text))
