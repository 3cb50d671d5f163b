"""A trained model, its serialization as one safetensors file, and its model card."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from patchid_common.arrays import FloatArray
from patchid_common.config.splits import SPLIT_NAMES
from patchid_common.errors import PatchIDError
from patchid_common.io.console import escape_unprintable, format_table
from patchid_common.metrics.formatting import format_unless_noisy
from patchid_common.model.limits import QualityLimits
from patchid_common.model.metadata import PRIVATE_STRATEGY, ModelMetadata

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
BEST_MODEL_FILE = "best.safetensors"
"""The model that a site should use, in the same directory as its `MODEL_FILE`."""
PROBE_NAMES = ("novelty_axes", "species_heads", "species_shifts")

_CORRUPT_ZERO_RUN_BYTES = 1024
_NOT_RECORDED = "not recorded"


@dataclass(frozen=True)
class Model:
    """A trained model.

    Attributes:
        head: One weight per feature, followed by the bias.
        description: The recipe, threshold, validation rates and other metadata.
        probes: The auxiliary heads that training produced, by their names in `PROBE_NAMES`.
    """

    head: FloatArray
    description: ModelMetadata
    probes: dict[str, FloatArray] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """A hash of the head and the threshold, which is identical at every site."""
        parameters = np.append(self.head, self.description.threshold).astype("<f8")
        return f"m-{hashlib.sha256(parameters.tobytes()).hexdigest()[:12]}"

    def to_arrays(self) -> dict[str, FloatArray]:
        """Return the tensors as they are sent to sites. A missing probe has zero rows."""
        empty_probe = np.empty((0, len(self.head)))
        probes = {name: self.probes.get(name, empty_probe) for name in PROBE_NAMES}
        return {"heads": self.head[None]} | probes

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, FloatArray], description: ModelMetadata) -> "Model":
        """Restore a model from the output of `to_arrays`."""
        probes = {name: arrays[name] for name in PROBE_NAMES if len(arrays[name])}
        return cls(arrays["heads"][0], description, probes)

    def to_bytes(self) -> bytes:
        """Serialize the model as a safetensors file. The output is deterministic."""
        tensors = {"weight": self.head[:-1], "bias": self.head[-1:]}
        tensors |= {name: np.ascontiguousarray(heads) for name, heads in self.probes.items()}
        file_metadata = {
            "format": f"patchid-model {FORMAT_VERSION}",
            "id": self.id,
            "description": self.description.model_dump_json(),
        }
        file_metadata["sha256"] = _compute_checksum(tensors, file_metadata["description"])
        if self.description.privacy:
            file_metadata["privacy"] = self.description.privacy.describe()
        # Sites compare their files by checksum, but safetensors writes its header in random order.
        content = save(tensors, file_metadata)
        header_end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(json.loads(content[8:header_end]), sort_keys=True).encode()
        header += b" " * (-len(header) % 8)
        return len(header).to_bytes(8, "little") + header + content[header_end:]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Model":
        """Load a model file, or the `model.safetensors` of a run directory. `~` is expanded.

        Raises:
            PatchIDError: If the file is missing, corrupt, or in a newer format.
        """
        # Unlike `Path.expanduser`, this does not raise an error for an unknown user name.
        if (path := Path(os.path.expanduser(path))).is_dir():  # noqa: PTH111
            path /= MODEL_FILE
        if not path.is_file():
            raise PatchIDError(
                f"Model file {path} does not exist. Pass a run directory or its {MODEL_FILE}.",
                code="model-not-found",
            )
        try:
            return cls._read_file(path)
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise PatchIDError(
                f"{path} is not a PatchID model, or is corrupt. Pass the {MODEL_FILE} of a run "
                "directory, or restore the file.",
                code="model-invalid",
            ) from None

    @classmethod
    def _read_file(cls, path: Path) -> "Model":
        with safe_open(path, framework="numpy") as file:
            file_metadata = file.metadata() or {}
            format_name, _, version = file_metadata["format"].partition(" ")
            if format_name == "patchid-model" and int(version) > FORMAT_VERSION:
                raise PatchIDError(
                    f"{path} has format {version}, but this release supports up to "
                    f"{FORMAT_VERSION}. Upgrade PatchID.",
                    code="format-too-new",
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        head = np.append(tensors["weight"], tensors["bias"])
        probes = {name: tensors[name] for name in PROBE_NAMES if name in tensors}
        if version == "1":
            # Format 1 has no checksum, but a trained head never has a long run of exact zeros.
            is_intact = bytes(_CORRUPT_ZERO_RUN_BYTES) not in head.tobytes() or not head.any()
        else:
            checksum = _compute_checksum(tensors, file_metadata["description"])
            is_intact = file_metadata["sha256"] == checksum
        if not is_intact:
            raise _create_corruption_error(path, "the integrity check failed")

        fields = json.loads(file_metadata["description"])
        if version == "1":
            requires_document = "document" in fields["needs"]
            limits = QualityLimits.create_default(fields["card_widths"], requires_document)
            fields |= {"limits": limits, "copies": False, "told_species": ()}
            fields |= {"strategy": PRIVATE_STRATEGY} if fields["privacy"] else {}
        metadata = ModelMetadata.model_validate(fields)
        all_heads = np.vstack([head, *probes.values()])
        if len(head) != metadata.recipe.feature_dim + 1 or not np.isfinite(all_heads).all():
            raise _create_corruption_error(path, "its head has a wrong size or non-finite values")
        return cls(head.astype(np.float64), metadata, probes)


def _compute_checksum(tensors: Mapping[str, FloatArray], metadata_json: str) -> str:
    chunks = (name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(chunks) + metadata_json.encode()).hexdigest()


def _create_corruption_error(path: Path, reason: str) -> PatchIDError:
    return PatchIDError(
        f"{path} is corrupt: {reason}. Download it again, or restore it from a backup.",
        code="model-corrupt",
    )


def format_model_card(model: Model) -> str:
    """Format a model's provenance, recipe, validation rates and notices for the terminal."""
    metadata = model.description
    provenance, rates, recipe = metadata.origin, metadata.validation, metadata.recipe
    photo_counts = [
        f"{split_name} {counts[0]} / {counts[1]}"
        for split_name in SPLIT_NAMES
        if (counts := metadata.photos.get(split_name))
    ]
    rows = {
        "Model": model.id,
        "Date": str(provenance.date) if provenance else _NOT_RECORDED,
        "Roster": ", ".join(provenance.roster) if provenance else _NOT_RECORDED,
        "Release": provenance.release if provenance else _NOT_RECORDED,
        "Strategy": ": ".join(filter(None, [metadata.strategy, metadata.algorithm])),
        "Recipe": f"{recipe.name}, {recipe.backbone}, patches of {recipe.patch_size} px, "
        f"anonymization {recipe.anonymization}",
        "Species": ", ".join(metadata.species),
        "Photos, bona fide / attacks": ", ".join(photo_counts) or "not counted",
        "Threshold": f"{metadata.threshold:.4g}",
        "Validation rates": format_unless_noisy(
            f"document EER {rates.document_eer:.1%}, APCER {rates.apcer:.1%}, "
            f"BPCER {rates.bpcer:.1%}",
            rates.noise,
        ),
        "Validation cardholders": format_unless_noisy(
            f"at least {rates.cardholders[0]} bona fide and {rates.cardholders[1]} with attacks",
            rates.noise,
        ),
    }
    privacy_statement = "This model has no differential privacy guarantee."
    if metadata.privacy:
        privacy_statement = metadata.privacy.describe()
    notices = map(escape_unprintable, metadata.get_notices())
    return "\n\n".join([format_table(list(rows.items())), privacy_statement, *notices])
