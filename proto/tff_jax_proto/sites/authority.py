"""Makes a certificate authority and the kits, and adds and removes sites."""

import datetime
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from tff_jax_proto.files import write_atomically
from tff_jax_proto.schemas.sites_pb2 import Roster
from tff_jax_proto.sites import kits, rosters
from tff_jax_proto.sites.circles import MOST_SITES
from tff_jax_proto.sites.kits import AUTHORITY, SERVER, SITE, Kit

_DAYS = 3653  # For which the authority is valid, and all that it signs.
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]*)):([0-9]{1,5})", re.I | re.A)


def provision(
    folder: Path, address: str | None, added: Sequence[str], removed: Sequence[str]
) -> list[str]:
    """Returns the names of the kits that must be handed out. A site that is there keeps its key.

    Every kit in the folder gets the new roster. The other sites will have it from the server.
    """
    is_new = not (folder / AUTHORITY).exists()
    old = None if is_new else Kit(folder / AUTHORITY, AUTHORITY)
    if is_new and folder.exists() and any(folder.glob(f"*/{kits.SETTINGS}")):
        raise FileExistsError(
            f"{folder} has kits but no {AUTHORITY}/. Put that folder back, or use an empty one."
        )
    address = address or (old.address if old else None)
    if not address:
        raise ValueError(f"{folder} has no kits yet. Give --server HOST:PORT to make them.")
    host = host_in(address)
    before = (old.roster() if old else None) or Roster()
    sites = _remaining(dict(sorted(before.sites.items())), removed)
    new = [name for name in dict.fromkeys(added) if name not in sites]
    _check_names([*sites, *new])
    if is_new:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _authority(key)
        _write_keys(folder / AUTHORITY, key, certificate, certificate)
        kits.write_settings(folder / AUTHORITY, address, before)
    authority = old or Kit(folder / AUTHORITY, AUTHORITY)
    has_moved = authority.address != address
    sites |= {name: _issue(authority, folder / name, SITE, None) for name in new}
    if has_moved or not (folder / SERVER / kits.KEY).exists():
        server = _issue(authority, folder / SERVER, SERVER, host)
    else:
        server = before.server or kits.fingerprint(Kit(folder / SERVER, SERVER).certificate)
    roster = Roster(serial=before.serial + 1, server=server, sites=sites)
    roster = rosters.signed(roster, authority.key)
    here = [name for name in sites if (folder / name).is_dir()]
    for name in AUTHORITY, SERVER, *here:
        kits.write_settings(folder / name, address, roster)
    return [SERVER, *(name for name in here if name in new or has_moved)]


def host_in(address: str) -> str:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 2**16:
        raise ValueError(
            "An address must be HOST:PORT, such as fl.example.org:8443, 10.0.0.1:8443 or "
            f"[::1]:8443; got {address!r}."
        )
    return found[1] or found[2]


def _remaining(sites: dict[str, str], removed: Sequence[str]) -> dict[str, str]:
    if unknown := sorted(set(removed) - sites.keys()):
        listed = ", ".join(sites) or "none"
        raise ValueError(f"There is no site {unknown[0]!r}. The sites are: {listed}.")
    return {name: fingerprint for name, fingerprint in sites.items() if name not in removed}


def _check_names(names: list[str]) -> None:
    if not 1 <= len(names) <= MOST_SITES:
        raise ValueError(f"There must be from 1 to {MOST_SITES} sites. Name each with --site.")
    taken = {AUTHORITY, SERVER}
    for name in names:
        if not re.fullmatch(r"[^\W_][\w.-]*", name) or len(name.encode()) > 64:
            raise ValueError(
                f"A site's name has up to 64 letters, digits, dots and dashes; got {name!r}."
            )
        if name.casefold() in taken:  # Some file systems would give both one folder.
            raise ValueError(f"The name {name!r} is taken. Choose another.")
        taken.add(name.casefold())


def _builder(name: str, key: Any) -> x509.CertificateBuilder:
    yesterday = datetime.datetime.now(datetime.UTC) - datetime.timedelta(1)  # Clocks differ.
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    builder = x509.CertificateBuilder(subject_name=subject, public_key=key.public_key())
    return builder.serial_number(x509.random_serial_number()).not_valid_before(yesterday)


def _authority(key: Any) -> x509.Certificate:
    name = f"tff-jax authority {x509.random_serial_number() % 16**16:016x}"
    builder = _builder(name, key).add_extension(x509.BasicConstraints(True, 0), True)
    builder = builder.issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(_DAYS)
    return builder.not_valid_after(end).sign(key, hashes.SHA256())


def _issue(authority: Kit, folder: Path, role: str, host: str | None) -> str:
    """A certificate can be used only in its role, so no site can pass for the server."""
    key, issuer = ec.generate_private_key(ec.SECP256R1()), authority.certificate
    builder = (
        _builder(folder.name, key)
        .issuer_name(issuer.subject)
        .not_valid_after(issuer.not_valid_after_utc)
        .add_extension(x509.BasicConstraints(False, None), True)
        .add_extension(x509.ExtendedKeyUsage([kits.USAGES[role]]), True)
    )
    if host:
        builder = builder.add_extension(x509.SubjectAlternativeName([_general_name(host)]), False)
    certificate = builder.sign(authority.key, hashes.SHA256())
    _write_keys(folder, key, certificate, issuer)
    return kits.fingerprint(certificate)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write_keys(folder: Path, key: Any, own: x509.Certificate, issuer: x509.Certificate) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    (folder / kits.KEY).touch(0o600)
    (folder / kits.KEY).chmod(0o600)
    for name, content in kits.pems_of(key, own, issuer).items():
        write_atomically(folder / name, content)
