"""The `patchid anonymize` and `patchid export` commands."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from patchid_client.datasets.entries import SkippedFile
from patchid_client.datasets.inputs import PhotoOptions
from patchid_common.config.recipe import Recipe, RecipeOptions
from patchid_common.io.console import escape_unprintable

LABELLED_INPUT_HELP = (
    "a manifest, a DLC-2021 directory, or a directory with real/ and fake/<species>/"
)


def add_anonymize_arguments(parser: ArgumentParser) -> None:
    excluded_options = "distinct_cardholders", "ray", "backbone", "patch_size", "max_patches"
    input_help = "a photo, a directory of photos or a manifest"
    add_photo_arguments(parser, input_help, "DIR", excluded_options)
    parser.set_defaults(run=run_anonymize)


def run_anonymize(options: Namespace) -> None:
    from patchid_client.preprocessing.review import anonymize_photos

    photo_count, skipped = anonymize_photos(options.input, options.out, *_parse_settings(options))
    print_skipped_photos(skipped)
    review_path = options.out / "review.html"
    print(f"{photo_count} masked, {len(skipped)} skipped. Review them in {review_path}")


def add_export_arguments(parser: ArgumentParser) -> None:
    excluded_options = "distinct_cardholders", "ray", "backbone"
    add_photo_arguments(parser, LABELLED_INPUT_HELP, "DIR", excluded_options)
    parser.set_defaults(run=run_export)


def run_export(options: Namespace) -> None:
    from patchid_client.preprocessing.export import export_patches

    photo_count, skipped = export_patches(options.input, options.out, *_parse_settings(options))
    print_skipped_photos(skipped)
    print(f"Exported the patches of {photo_count} photos to {options.out}; {len(skipped)} skipped.")


def add_photo_arguments(
    parser: ArgumentParser,
    input_help: str,
    output_metavar: str,
    excluded_options: tuple[str, ...] = (),
) -> None:
    """Add INPUT, --out, and the recipe and photo options that are not in `excluded_options`."""
    parser.add_argument("input", type=Path, metavar="INPUT", help=input_help)
    parser.add_argument(
        "--out", type=Path, required=True, metavar=output_metavar, help="the output directory"
    )
    RecipeOptions.add_arguments(parser, exclude=excluded_options)
    PhotoOptions.add_arguments(parser, exclude=excluded_options)


def print_skipped_photos(skipped: Iterable[SkippedFile]) -> None:
    for file in skipped:
        print(escape_unprintable(f"Skipped {file.name}: {file.reason}"))


def _parse_settings(options: Namespace) -> tuple[Recipe, PhotoOptions]:
    values = vars(options)
    return RecipeOptions.from_options(values).resolve(), PhotoOptions.from_options(values)
