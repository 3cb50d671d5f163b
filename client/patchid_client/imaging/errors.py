"""Errors that reject a single photo without aborting its batch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from patchid_common.errors import PatchIDError
from patchid_common.model.quality_checks import NOT_AN_ID_MESSAGE, ReasonCode

# These libraries raise the same exception type for a failed allocation as for any other error.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"can't allocate memory|not enough memory|could not create a primitive$"  # torch on a CPU
    r"|out of memory|_ALLOC_FAILED"  # CUDA, cuBLAS and cuDNN
    r"|failed to allocate|insufficient memory"  # ONNX Runtime and OpenCV
    r"|bad[_ ]alloc|cannot allocate memory",  # C++ and ENOMEM
    re.IGNORECASE,
)


class UnusablePhotoError(PatchIDError):
    """A photo cannot be processed. The other photos of its batch are unaffected.

    Args:
        code: The code that a `cannot-assess` verdict reports.
        reason: What is wrong with the photo, and how to correct it.
        option_hint: A remedy that requires changing the recipe. Verdicts omit it, because a
            trained model's recipe is fixed.
    """

    code: ReasonCode

    def __init__(self, code: ReasonCode, reason: str, option_hint: str = "") -> None:
        super().__init__(f"{reason} {option_hint}".strip(), code=code)
        self.reason, self.option_hint = reason, option_hint

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.reason, self.option_hint)

    @property
    def is_permanent(self) -> bool:
        """Whether a retry would fail too. I/O and out-of-memory errors can be transient."""
        return self.code not in ("unreadable", "too-large")


def create_not_an_id_error() -> UnusablePhotoError:
    """Create the error for a photo in which no ID document is detected."""
    return UnusablePhotoError(
        "not-an-id", NOT_AN_ID_MESSAGE, "If the image is cropped to the card, use --whole-image."
    )


@contextmanager
def reject_on_memory_error() -> Iterator[None]:
    """Convert a failed allocation, in Python or a native library, to `UnusablePhotoError`."""
    try:
        yield
    except PatchIDError:
        raise
    except Exception as error:
        # The message of an OSError includes the file name, which must not be matched.
        message = getattr(error, "strerror", None) or str(error)
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(message)):
            raise
        raise UnusablePhotoError(
            "too-large",
            "Out of memory while processing the image. Free memory, or crop the image to the card.",
        ) from None
