"""Base classes for immutable, validated settings.

A setting is declared once, as a field. The command line, Python keywords, Flower's run config and
TOML files all populate the same fields.
"""

import tomllib
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from patchid_common.errors import PatchIDError


def define_option(default: Any, metavar: str | None, help_text: str, **constraints: Any) -> Any:
    """Define a field that is also a command-line option. A default of `...` makes it required."""
    return Field(default, title=metavar, description=help_text, **constraints)


class Settings(BaseModel):
    """A frozen pydantic model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def add_arguments(cls, parser: ArgumentParser, *, exclude: tuple[str, ...] = ()) -> None:
        """Add an option for each `define_option` field. `from_options` validates the values."""
        for name, field in cls.model_fields.items():
            if not field.description or name in exclude:
                continue
            keywords: dict[str, Any] = {
                "metavar": field.title,
                "required": field.is_required(),
                "type": _parse_non_empty,
            }
            help_text = field.description
            if field.annotation is bool:
                keywords = {"action": BooleanOptionalAction if field.default else "store_true"}
            elif not field.is_required() and field.default is not None:
                help_text += f" (default: {field.default})"
            if get_origin(field.annotation) is Literal:
                keywords |= {"choices": get_args(field.annotation), "type": type(field.default)}
            parser.add_argument(f"--{name.replace('_', '-')}", help=help_text, **keywords)

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """Create settings like `from_options`, but reject unknown keys.

        Ignoring a misspelled `epsilon` would silently disable differential privacy.
        """
        if unknown_keys := [key for key in config if key.replace("-", "_") not in cls.model_fields]:
            valid_keys = ", ".join(cls.model_fields).replace("_", "-")
            raise PatchIDError(
                f"Unknown setting {', '.join(unknown_keys)}. Choose from {valid_keys}.",
                code="setting-unknown",
            )
        return cls.from_options(config)

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Create settings from the keys that are fields. The values "" and None mean unset.

        Raises:
            PatchIDError: If a value is invalid.
        """
        values = {key.replace("-", "_"): value for key, value in options.items()}
        fields = {key: values[key] for key in cls.model_fields if values.get(key) not in ("", None)}
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise PatchIDError(
                f"Invalid settings: {format_validation_error(error, '-')}.", code="settings-invalid"
            ) from None


class TomlSettings(Settings):
    """Settings stored in a user-editable TOML file.

    A subclass declares a field `format`, whose default is the version that it writes. Files of an
    earlier version may only lack fields, which then take their defaults.
    """

    header_comment: ClassVar[str] = ""
    """Comment lines that `save` writes at the top of the file."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate a UTF-8 file, with or without a BOM."""
        try:
            return cls.parse(path.read_text(encoding="utf-8-sig"), str(path))
        except UnicodeDecodeError:
            raise PatchIDError(
                f"{path} is not UTF-8 text. Save it as UTF-8.", code="toml-invalid"
            ) from None

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        """Parse and validate TOML. `source` is the path or URL that error messages name.

        Raises:
            PatchIDError: If the syntax or a value is invalid, or the format version is too new.
        """
        try:
            fields = tomllib.loads(text)
            version, supported_version = fields.get("format"), cls.model_fields["format"].default
            if isinstance(version, int) and version > supported_version:
                raise PatchIDError(
                    f"{source} has format {version}, but this release supports up to "
                    f"{supported_version}. Upgrade PatchID.",
                    code="format-too-new",
                )
            return cls.model_validate(fields)
        except tomllib.TOMLDecodeError as error:
            raise PatchIDError(
                f"{source} is not valid TOML ({error}). Check the path, or correct the syntax.",
                code="toml-invalid",
            ) from None
        except ValidationError as error:
            raise PatchIDError(
                f"Invalid settings in {source}: {format_validation_error(error)}.",
                code="settings-invalid",
            ) from None

    def save(self, path: Path) -> None:
        """Write the file atomically, in the current format version."""
        from patchid_common.io.files import write_atomically  # filelock is slow to import.

        fields = self.model_dump(mode="json", exclude_none=True)
        fields["format"] = type(self).model_fields["format"].default
        text = self.header_comment + tomli_w.dumps(fields, multiline_strings=True)
        write_atomically(path, text.encode())


def format_validation_error(error: ValidationError, separator: str = "_") -> str:
    """Format all validation failures on one line. `separator` replaces `_` in field names."""
    return "; ".join(
        f"{' '.join(map(str, failure['loc'])).replace('_', separator)}: ".removeprefix(": ")
        + failure["msg"].removeprefix("Value error, ").rstrip(".")
        for failure in error.errors()
    )


def _parse_non_empty(text: str) -> str:
    """Reject "", so that an unset shell variable (`--epsilon "$E"`) does not select the default."""
    if not text:
        raise ArgumentTypeError("the value must not be empty")
    return text
