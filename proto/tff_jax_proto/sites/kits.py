"""A kit: the folder with one party's key and certificate, the server's address and the roster."""

import datetime
import json
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tff_jax_proto.files import write_atomically
from tff_jax_proto.schemas.sites_pb2 import Roster
from tff_jax_proto.sites import rosters

VERSION = 2
SETTINGS, KEY, CERTIFICATE, TRUSTED = "kit.json", "key.pem", "certificate.pem", "authority.pem"
AUTHORITY, SERVER, SITE = "authority", "server", "site"  # The roles.
USAGES = {SERVER: ExtendedKeyUsageOID.SERVER_AUTH, SITE: ExtendedKeyUsageOID.CLIENT_AUTH}
_PEMS = KEY, CERTIFICATE, TRUSTED


class Kit:
    def __init__(self, folder: str | os.PathLike[str], role: str) -> None:
        self.folder = Path(folder).expanduser()
        self.address, _ = self._settings()
        try:
            key, *certificates = [(self.folder / name).read_bytes() for name in _PEMS]
            self.key: Any = serialization.load_pem_private_key(key, None)
            self.certificate, self.authority = map(x509.load_pem_x509_certificate, certificates)
        except FileNotFoundError as error:
            raise self._damaged(f"it has no {Path(error.filename).name}") from None
        except (ValueError, TypeError):
            raise self._damaged("its key or a certificate can't be read") from None
        self.name = name_in(self.certificate)
        self.pems = pems_of(self.key, self.certificate, self.authority)  # Only what is checked.
        self.authority_fingerprint = fingerprint(self.authority)
        if (own := role_of(self.certificate)) != role:
            owner = f"the site {self.name}" if own == SITE else f"the {own}"
            raise ValueError(f"{self.folder} is the kit of {owner}. Give the {role}'s kit.")
        if self.key.public_key() != self.certificate.public_key():
            raise self._damaged("its key is not that of its certificate")
        try:
            _verify(self.certificate, self.authority)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        if (path := self.folder / KEY).stat().st_mode & 0o077:
            fix = f"chmod 600 {shlex.quote(str(path))}"
            warnings.warn(f"Other users can read the kit's key. Run: {fix}", stacklevel=2)

    def roster(self) -> Roster | None:
        """Reads it anew, since it may change while a party runs.

        A site's kit of version 1 has none. The server's has a list that nobody has signed.
        """
        _, roster = self._settings()
        if roster and not roster.server and role_of(self.certificate) == SERVER:
            roster.server = fingerprint(self.certificate)
        if roster and roster.serial and not rosters.is_signed(roster, self.authority):
            raise self._damaged("its roster is not the one that the authority signed")
        return roster

    def sites(self) -> dict[str, str]:
        """The fingerprint of each site on the roster."""
        roster = self.roster()
        return dict(sorted(roster.sites.items())) if roster else {}

    def _settings(self) -> tuple[str, Roster | None]:
        if not (self.folder / SETTINGS).is_file():
            raise FileNotFoundError(
                f"{self.folder} is no kit, since it has no {SETTINGS}. Give one of the folders "
                "that `tff-jax provision` made, such as kits/server."
            )
        try:
            content = json.loads((self.folder / SETTINGS).read_bytes())
            if content["version"] == 1:
                sites = content.get("sites")
                return str(content["server"]), Roster(sites=sites) if sites else None
            if content["version"] <= VERSION:
                return str(content["server"]), rosters.from_json(content["roster"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise self._damaged(f"its {SETTINGS} is damaged") from None
        raise ValueError(f"The kit {self.folder} is from a newer tff-jax. Upgrade it.")

    def _damaged(self, problem: str) -> ValueError:
        return ValueError(f"The kit {self.folder} can't be used: {problem}. Get it anew.")


def write_settings(folder: Path, address: str, roster: Roster) -> None:
    content = {"version": VERSION, "server": address, "roster": rosters.to_json(roster)}
    write_atomically(folder / SETTINGS, f"{json.dumps(content, indent=2)}\n".encode())


def pems_of(key: Any, own: x509.Certificate, issuer: x509.Certificate) -> dict[str, bytes]:
    """By their files' names."""
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = key.private_bytes(pem, form, serialization.NoEncryption())
    return dict(zip(_PEMS, [secret, own.public_bytes(pem), issuer.public_bytes(pem)]))


def name_in(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return "".join(str(name.value) for name in names)


def role_of(certificate: x509.Certificate) -> str:
    values = (extension.value for extension in certificate.extensions)
    usages = [x for value in values if isinstance(value, x509.ExtendedKeyUsage) for x in value]
    return next((role for role, usage in USAGES.items() if usages == [usage]), AUTHORITY)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def _verify(certificate: x509.Certificate, authority: x509.Certificate) -> None:
    try:
        certificate.verify_directly_issued_by(authority)
    except (InvalidSignature, ValueError, TypeError):
        raise ValueError("its certificate is another authority's") from None
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.datetime.now(datetime.UTC) <= end:
        raise ValueError(f"its certificate is valid only from {start:%F} to {end:%F}")
