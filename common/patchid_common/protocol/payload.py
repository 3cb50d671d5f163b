"""The base of typed requests and replies: dataclasses of arrays with declared shapes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self, cast, get_type_hints

import numpy as np

from patchid_common.arrays import FloatArray

type Shape = tuple[int | str, ...]
"""A string names a dimension that the config fixes, or that the request chooses up to a limit."""


class ArraySpec(NamedTuple):
    """The annotation of a payload field."""

    shape: Shape
    description: str = ""
    """The text that describes the array in the site's audit log."""
    fractional_bits: int = 40
    """The fixed-point resolution under secure aggregation. Fewer bits give a wider range."""
    dtype: type = np.float64
    """An int64 array is added modulo 2**64, and `fractional_bits` does not apply."""
    is_persistent: bool = False
    """A large input that is sent once per training. The site keeps it in its client state."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Payload:
    """Each field is an `Annotated[FloatArray, ArraySpec(...)]`."""

    @classmethod
    def get_specs(cls) -> Mapping[str, ArraySpec]:
        return _read_specs(cast(Hashable, cls))

    @classmethod
    def get_fractional_bits(cls) -> dict[str, int | None]:
        """Return each array's fixed-point resolution, or None for an integer array."""
        return {
            name: spec.fractional_bits if spec.dtype is np.float64 else None
            for name, spec in cls.get_specs().items()
        }

    @classmethod
    def resolve_shapes(cls, dimensions: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(dimensions[size] if isinstance(size, str) else size for size in spec.shape)
            for name, spec in cls.get_specs().items()
        }

    @classmethod
    def sum_all(cls, payloads: Iterable[Self]) -> Self:
        """Add one or more payloads field by field, in order."""
        iterator = iter(payloads)
        totals = {name: values.copy() for name, values in next(iterator).to_arrays().items()}
        for payload in iterator:
            for name, values in payload.to_arrays().items():
                totals[name] += values
        return cls(**totals)

    def to_arrays(self) -> dict[str, FloatArray]:
        return dict(vars(self))

    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self.to_arrays().values())


@cache
def _read_specs(payload_class: Hashable) -> dict[str, ArraySpec]:
    hints = get_type_hints(payload_class, include_extras=True)
    return {
        name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")
    }
