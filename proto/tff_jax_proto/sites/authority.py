"""Makes a certificate authority and the kits, and adds and removes sites."""

import datetime
import ipaddress
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from tff_jax_proto.files import write_atomically
from tff_jax_proto.sites import kits
from tff_jax_proto.sites.kits import AUTHORITY, SERVER, SITE, Kit

MAX_SITES = 100
_DAYS = 3653  # For which the authority is valid, and all that it signs.
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]*)):([0-9]{1,5})", re.I | re.A)


def provision(
    folder: Path, address: str | None, added: Sequence[str], removed: Sequence[str]
) -> list[str]:
    """Returns the names of the kits that are new or changed. A site that is there keeps its own."""
    is_new = not (folder / AUTHORITY).exists()
    old = None if is_new else Kit(folder / AUTHORITY, AUTHORITY)
    if is_new and folder.exists() and any(folder.glob(f"*/{kits.SETTINGS}")):
        raise FileExistsError(
            f"{folder} has kits but no {AUTHORITY}/. Put that folder back, or use an empty one."
        )
    address = address or (old.address if old else None)
    if not address:
        raise ValueError(f"{folder} has no kits yet. Give --server HOST:PORT to make them.")
    host, sites = host_in(address), _remaining(old.sites() if old else {}, removed)
    new = [name for name in dict.fromkeys(added) if name not in sites]
    _check_names([*sites, *new])
    if is_new:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _authority(key)
        _write_keys(folder / AUTHORITY, key, certificate, certificate)
        _write_settings(folder / AUTHORITY, server=address)
    authority, has_moved = old or Kit(folder / AUTHORITY, AUTHORITY), old and old.address != address
    sites |= {name: _issue(authority, folder / name, SITE, None) for name in new}
    if has_moved or not (folder / SERVER / kits.KEY).exists():
        _issue(authority, folder / SERVER, SERVER, host)
    changed = [name for name in sites if name in new or (has_moved and (folder / name).is_dir())]
    for name in changed:
        _write_settings(folder / name, server=address)
    for name in SERVER, AUTHORITY:
        _write_settings(folder / name, server=address, sites=dict(sorted(sites.items())))
    return [SERVER, *changed]


def host_in(address: str) -> str:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 2**16:
        raise ValueError(
            "An address must be HOST:PORT, such as fl.example.org:8443, 10.0.0.1:8443 or "
            f"[::1]:8443; got {address!r}."
        )
    return found[1] or found[2]


def _remaining(sites: dict[str, str], removed: Sequence[str]) -> dict[str, str]:
    for name in set(removed) - sites.keys():
        raise ValueError(f"There is no site {name!r}. The sites are: {', '.join(sites) or 'none'}.")
    return {name: fingerprint for name, fingerprint in sites.items() if name not in removed}


def _check_names(names: list[str]) -> None:
    if not 1 <= len(names) <= MAX_SITES:
        raise ValueError(f"There must be from 1 to {MAX_SITES} sites. Name each with --site.")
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


def _write_settings(folder: Path, **settings: Any) -> None:
    content = json.dumps({"version": kits.VERSION, **settings}, indent=2)
    write_atomically(folder / kits.SETTINGS, f"{content}\n".encode())
