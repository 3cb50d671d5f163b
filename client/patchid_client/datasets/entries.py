"""Records that describe a photo apart from its pixels: its labels, location and metadata.

The fields of `Labels` and `ImageMetadata` are SQL columns of the feature store, in column order.
"""

from dataclasses import dataclass, field
from pathlib import Path

from patchid_common.config.splits import ManifestSplit
from patchid_common.model.quality_checks import ImageQuality

PHOTO_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "BMP": ".bmp",
}
PHOTO_SUFFIXES = frozenset(" ".join(PHOTO_FORMATS.values()).split()) | {".pdf"}

# A photo's key hashes the `repr` of its corners and boxes, so both must remain plain tuples.
type Corners = tuple[tuple[float, float], ...]
"""The card's (x, y) corners in the upright photo, in pixels, clockwise from the top left."""
type Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright card."""


@dataclass(frozen=True)
class Labels:
    """The annotations of one photo. An empty string means that the input gives no value."""

    species: str = ""
    """The attack species. Empty for bona fide."""
    cardholder: str = ""
    site: str = ""
    layout: str = ""
    split: ManifestSplit = ""

    @property
    def is_attack(self) -> bool:
        return bool(self.species)


@dataclass(frozen=True)
class ManifestEntry:
    """One input photo, or one directory with the precomputed patches of a photo."""

    name: str
    """The display name: the path relative to the input directory, or as the manifest gives it."""
    path: Path
    labels: Labels
    corners: Corners | None = None
    zones: tuple[Box, ...] = ()
    is_labelled: bool = True
    """Whether the input specifies the photo's class."""
    content: bytes | None = field(default=None, compare=False, repr=False)
    """The file's bytes, for a remote worker that cannot read `path`."""

    @property
    def source(self) -> Path | bytes:
        return self.path if self.content is None else self.content

    @property
    def is_patch_directory(self) -> bool:
        return self.content is None and self.path.is_dir()


@dataclass(frozen=True)
class SkippedFile:
    """An input file that was excluded."""

    name: str
    reason: str
    """A message for the user."""
    code: str = "photo-rejected"
    """A stable identifier of the reason, for programs and tests."""


@dataclass(frozen=True)
class ImageMetadata:
    """Measurements of a photo that are stored with its features."""

    pixels: int
    """The pixel count of the photo."""
    card_width: int
    """The card's width in the photo, in pixels."""
    jpeg_quality: float
    masked_share: float
    """The fraction of the card that is masked."""
    synthetic: bool
    digest: str
    """A hash of the pixels, independent of the container. The seed cannot be derived from it."""
    quality: ImageQuality = field(default_factory=ImageQuality)


def create_unlabelled_entry(name: str, path: Path) -> ManifestEntry:
    """Create the entry of a photo whose class is unknown."""
    return ManifestEntry(name, path, Labels(), is_labelled=False)
