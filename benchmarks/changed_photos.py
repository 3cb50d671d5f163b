"""Count the verdicts of `patchid score` on original photos and on degraded versions of them.

    python -m benchmarks.changed_photos TEST.csv CHANGED --out DIR [--train TRAIN.csv] [--every N]
                                        [options of prepare]

CHANGED has one subdirectory per degradation, whose manifest.csv lists the degraded versions of the
photos in TEST.csv. Without --train, each site of TEST.csv is scored by a model of the other sites.
"""

import argparse
import csv
import io
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

Row = dict[str, str]
VERDICTS = ("real", "fake", "cannot-assess")


def run_patchid(*arguments: object) -> str:
    """Run a `patchid` command in a subprocess, and return its standard output."""
    command = [sys.executable, "-m", "patchid", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_rows(manifest_path: Path) -> list[Row]:
    """Read a manifest, and make its `path` column absolute."""
    with manifest_path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [row | {"path": str(manifest_path.absolute().parent / row["path"])} for row in rows]


def write_rows(manifest_path: Path, rows: list[Row]) -> Path:
    """Write a manifest, and return its path."""
    with manifest_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)
    return manifest_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path)
    parser.add_argument("changed", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--every", type=int, default=1, help="score every Nth photo of a class")
    options, prepare_arguments = parser.parse_known_args()
    options.out.mkdir(exist_ok=True)
    manifest_paths = {"original": options.test} | {
        path.parent.name: path for path in sorted(options.changed.glob("*/manifest.csv"))
    }
    rows_by_condition = {
        condition: sorted(read_rows(path), key=lambda row: row["label"])[:: options.every]
        for condition, path in manifest_paths.items()
    }
    verdict_counts = defaultdict[tuple[str, str], Counter[str]](Counter)

    site_names = [""] if options.train else sorted({row["site"] for row in read_rows(options.test)})
    for held_out_site in site_names:
        training_rows = read_rows(options.train or options.test)
        if held_out_site:
            for row in training_rows:
                row["split"] = "test" if row["site"] == held_out_site else "train"
        store_directory, run_directory = options.out / "store", options.out / f"run-{held_out_site}"
        training_manifest = write_rows(options.out / "train.csv", training_rows)
        run_patchid("prepare", training_manifest, "--out", store_directory, *prepare_arguments)
        run_patchid("simulate", store_directory, "--out", run_directory, "--in-process")
        test_cases = [
            (condition, row)
            for condition, rows in rows_by_condition.items()
            for row in rows
            if not held_out_site or row["site"] == held_out_site
        ]
        test_manifest = write_rows(options.out / "test.csv", [row for _, row in test_cases])
        verdicts_csv = run_patchid("score", run_directory, test_manifest, "--csv")
        (run_directory / "verdicts.csv").write_text(verdicts_csv)
        results = csv.DictReader(io.StringIO(verdicts_csv))
        for (condition, _), result in zip(test_cases, results, strict=True):
            verdict_counts[condition, result["label"]][result["verdict"]] += 1

    print(f"{'':12}{'Attacks':30}Bona fide ({', '.join(VERDICTS)})")
    for condition in rows_by_condition:
        attacks, bona_fide = verdict_counts[condition, "fake"], verdict_counts[condition, "real"]
        cells = (
            f"{counts[verdict] / counts.total():<10.1%}"
            for counts in (attacks, bona_fide)
            for verdict in VERDICTS
        )
        print(f"{condition:12}{''.join(cells)}of {attacks.total()} and {bona_fide.total()}")


if __name__ == "__main__":
    main()
