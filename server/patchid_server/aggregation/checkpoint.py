"""Saves each round's aggregate as it arrives.

Training is a deterministic function of those aggregates. So it resumes by running again from round
1, and sends only the requests whose aggregates are not saved.
"""

import datetime
import secrets
import shutil
from pathlib import Path

from safetensors.numpy import load_file

from patchid_common.arrays import FloatArray
from patchid_common.config.settings import Settings
from patchid_common.errors import CommunicationRoundError, PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import create_private_directory, write_atomically
from patchid_common.model.metadata import get_utc_date
from patchid_common.protocol.messages import PROTOCOL_VERSION, SerializedRequest, serialize_arrays

_JOB_FILE = "job.json"


class Job(Settings):
    """What a training must have in common with an interrupted one to resume it."""

    protocol: int = PROTOCOL_VERSION
    roster: str
    sites: tuple[str, ...] = ()
    plan: str
    """The training config, as JSON."""
    options: str
    private: bool


def load_interrupted_job(directory: Path) -> Job | None:
    if (path := directory / _JOB_FILE).exists() and any(directory.glob("*.safetensors")):
        return Job.model_validate_json(path.read_bytes())
    return None


class Checkpoint:
    """The saved rounds of one job.

    Attributes:
        start_date: Recorded in the model, so that a resumed training delivers the same file.
    """

    def __init__(self, directory: Path, job: Job, *, restart: bool = False) -> None:
        self._directory = directory
        id_path, date_path = directory / "training", directory / "date"
        interrupted = None if restart else load_interrupted_job(directory)
        if interrupted == job:
            round_count = len(list(directory.glob("*.safetensors")))
            logger.info(f"Resuming the interrupted training after round {round_count}")
        elif interrupted and interrupted.private:
            raise PatchIDError(
                f"An interrupted training ({interrupted.options}) has spent privacy budget. Resume "
                "it with the same options and roster, or discard it with --restart.",
                code="private-training-interrupted",
            )
        else:
            if interrupted:
                logger.info(f"Discarding the interrupted job ({interrupted.options})")
            self.discard()
            create_private_directory(directory)
            write_atomically(id_path, secrets.token_hex(16).encode())
            write_atomically(date_path, get_utc_date().isoformat().encode())
            write_atomically(directory / _JOB_FILE, job.model_dump_json().encode())
        self.training_id = id_path.read_text()
        self.start_date = datetime.date.fromisoformat(date_path.read_text())

    def load_round(self, request: SerializedRequest) -> dict[str, FloatArray] | None:
        if (path := self._get_path(request)).exists():
            return load_file(path)
        if any(self._directory.glob(f"{request.header.round}-*.safetensors")):
            raise CommunicationRoundError(
                "Cannot resume the interrupted training, because floating-point results differ. "
                "Resume it with the same processor and libraries, or discard it with --restart.",
                code="resume-mismatch",
            )
        return None

    def save_round(self, request: SerializedRequest, arrays: dict[str, FloatArray]) -> None:
        write_atomically(self._get_path(request), serialize_arrays(arrays))

    def discard(self) -> None:
        # The job file is deleted first, so that a crash cannot leave a partial checkpoint valid.
        (self._directory / _JOB_FILE).unlink(missing_ok=True)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_path(self, request: SerializedRequest) -> Path:
        return self._directory / f"{request.header.round}-{request.digest.hex()}.safetensors"
