"""The site's human-readable log of each reply. An entry is written before the reply is sent."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

from patchid_common.protocol.messages import RequestHeader
from patchid_common.protocol.replies import Reply


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def record_reply(
        self, training_number: int, header: RequestHeader, payload: bytes, reply: Reply | None
    ) -> None:
        """Append the hash of `payload`, and the shape and range of each array.

        Args:
            training_number: The site's own count of trainings.
            header: The header of the request.
            payload: The bytes that are sent.
            reply: The values before masking, or None if a saved payload is sent again.
        """
        lines = [
            f"training {training_number}, round {header.round}, {header.request_type.label}: "
            f"{len(payload)} bytes, "
            f"{'with' if header.roster_fingerprint else 'WITHOUT'} secure aggregation, "
            f"{'with' if header.noise_multiplier else 'without'} noise, "
            f"SHA-256 {hashlib.sha256(payload).hexdigest()}{'' if reply else ', sent again'}"
        ]
        if reply:
            lines += [
                f"    {name} [{' x '.join(map(str, values.shape))}]: "
                f"{reply.get_specs()[name].description}, "
                f"from {values.min():.6g} to {values.max():.6g}"
                for name, values in reply.to_arrays().items()
            ]
        self._append_entry("\n".join(lines))

    def record_rejection(self, reason: str) -> None:
        self._append_entry(f"rejection: {reason}")

    def _append_entry(self, entry: str) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "a", encoding="utf-8") as file:
            file.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {entry}\n")
            file.flush()
            os.fsync(descriptor)
