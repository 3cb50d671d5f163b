"""The federation file: everything that a site needs in order to join. It contains no secrets."""

import ssl
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt

from patchid_common.config.labels import MAX_SPECIES
from patchid_common.config.recipe import Recipe
from patchid_common.config.settings import TomlSettings
from patchid_common.config.splits import SplitRule
from patchid_common.io.console import format_table
from patchid_common.protocol.roster import Roster, compute_fingerprint, compute_roster_fingerprint

FEDERATION_FILE = "federation.toml"


def parse_address(address: str) -> tuple[str, int]:
    """Split `HOST:PORT` into its host and port.

    Raises:
        ValueError: If `address` lacks either part, or has a scheme, a path or user information.
    """
    try:
        parts = urlsplit(f"//{address}")
        has_valid_characters = (
            address.isascii() and address.isprintable() and not set(address) & set("@ ")
        )
        if has_valid_characters and parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(
        f"{address!r} is not a valid address: expected HOST:PORT, such as patchid.example.org:9092"
    )


def create_client_ssl_context(authority_pem: str) -> ssl.SSLContext:
    """Create a TLS 1.3 client context that trusts only the given certificate authority.

    Raises:
        ValueError: If `authority_pem` is not a PEM certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_verify_locations(cadata=authority_pem)
    except (ssl.SSLError, TypeError):
        raise ValueError("the value is not a valid PEM certificate") from None
    return context


def _validate_address(address: str) -> str:
    parse_address(address)
    return address


def _validate_authority(authority_pem: str) -> str:
    create_client_ssl_context(authority_pem)
    return authority_pem


class FederationFile(TomlSettings):
    """The contents of `federation.toml`. `digest` depends on the names and order of the fields.

    Attributes:
        address: The `HOST:PORT` at which sites reach the server.
        authority: The PEM certificate of the only certificate authority that sites trust.
        species: The attack species that are reported by name.
        quorum: The minimum number of sites for a training run. If None, all must participate.
    """

    format: Literal[1, 2] = 2
    address: Annotated[str, AfterValidator(_validate_address)]
    authority: Annotated[str, AfterValidator(_validate_authority)]
    species: tuple[str, ...] = Field(max_length=MAX_SPECIES)
    split_seed: NonNegativeInt = 0
    quorum: int | None = Field(default=None, ge=2)
    recipe: Recipe
    roster: Roster = {}  # noqa: RUF012  (pydantic copies the default)

    @property
    def split(self) -> SplitRule:
        """The only split rule that sites accept in a request."""
        return SplitRule(seed=self.split_seed, draws=1)

    @property
    def fingerprint(self) -> str:
        """The hash of the roster and the quorum, which site operators compare out of band."""
        return compute_roster_fingerprint(self.roster, self.quorum)

    @property
    def digest(self) -> str:
        """The hash of all fields that a site accepts, except the address, which may be local."""
        return compute_fingerprint(self.model_dump_json(exclude={"format", "address"}))

    def format_roster_table(self) -> str:
        """Format the fingerprints of the sites and of the roster, with the quorum if one is set."""
        rows = [[name, compute_fingerprint(keys)] for name, keys in self.roster.items()]
        table = format_table([["Site", "Fingerprint"], *rows, ["(whole roster)", self.fingerprint]])
        if not self.quorum:
            return table
        return (
            f"{table}\n\nQuorum: any {self.quorum} of these sites may train without the others. "
            "By comparing runs with and without a site, the server can recover that site's sums."
        )
