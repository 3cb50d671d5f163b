import re
from collections import Counter

import pytest
from PIL import Image

from patchid_client.datasets.entries import Labels
from patchid_client.preprocessing.pipeline import Pipeline
from patchid_simulations.paper.protocol import create_paper_split


@pytest.mark.parametrize(
    ("layout_sizes", "test_count", "held_out_count"), [((14, 12, 4), 6, 4), ((10, 10, 10), 5, 5)]
)
def test_paper_split_is_80_20_with_held_out_layout(layout_sizes, test_count, held_out_count):
    labels = [
        Labels(species, f"{layout}-{index}", layout=str(layout))
        for layout, size in enumerate(layout_sizes)
        for index in range(size)
        for species in ("", "print")
    ]
    splits = create_paper_split(labels, seed=0).splits
    assert Counter(splits.values()) == {"development": 4 * test_count, "test": test_count}
    development_layouts = {name[0] for name, split in splits.items() if split == "development"}
    assert sum(name[0] not in development_layouts for name in splits) == held_out_count


@pytest.mark.parametrize("seed", range(20))
def test_paper_split_tests_both_classes_with_single_class_cardholders(seed):
    labels = [
        Labels("print" * (index % 8 > 1), str(index), layout="ab"[index % 2]) for index in range(32)
    ]
    splits = create_paper_split(labels, seed).splits
    test_classes = {label.is_attack for label in labels if splits.get(label.cardholder) == "test"}
    assert test_classes == {False, True}


def test_paper_split_holds_out_no_layout_common_to_all_cardholders():
    labels = [
        Labels(species, str(index), layout=layout)
        for index in range(9)
        for layout in "ab"
        for species in ("", "x")
    ]
    assert create_paper_split(labels, 0).splits == dict.fromkeys(map(str, range(9)), "")


@pytest.mark.slow
def test_paper_command_renders_all_tables_and_reuses_cache(
    run_cli, specimen_directory, tmp_path, monkeypatch
):
    def write_downscaled_photo(source_name, output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(specimen_directory / source_name) as image:
            image.reduce(3).save(output_path, comment=image.info["comment"])

    rows = ["path,label,cardholder,layout"]
    for index in range(3):
        write_downscaled_photo(f"real/0000{index}-0.jpg", tmp_path / f"{index}r.jpg")
        write_downscaled_photo(f"fake/screen/0000{index}-3.jpg", tmp_path / f"{index}f.jpg")
        rows += [f"{index}{label[0]}.jpg,{label},{index},{index}" for label in ("real", "fake")]
    manifest_path, cross_directory = tmp_path / "list.csv", tmp_path / "cross"
    manifest_path.write_text("\n".join(rows))
    write_downscaled_photo("fake/screen/00005-3.jpg", cross_directory / "fake/screen/a.jpg")
    command = ("paper", manifest_path, "--cross", cross_directory, "--max-patches", 1)

    output = run_cli(*command, "--out", tmp_path / "out")
    assert output.startswith("Synthetic")
    assert output == (tmp_path / "out/tables.txt").read_text()
    counts = re.search(r"none +6 \(60\) +(\d+) \(9520\) +(\d+) \(39440\) +(\d+) \(144160\)", output)
    assert 6 < int(counts[1]) < int(counts[2]) < int(counts[3])
    assert len(re.findall(r"\d\.\d \[\d+, \d+\] \(\d+\.\d\)", output)) == 3 * 7 + 6 * 6 + 2
    assert "the source predicts the label" in output

    monkeypatch.delattr(Pipeline, "mask_photo")
    assert run_cli(*command, "--out", tmp_path / "out") == output
