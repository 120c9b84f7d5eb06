"""Makes a certificate authority and the kits, and adds and removes sites."""

import datetime
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from tff_jax_proto.files import write_atomically
from tff_jax_proto.schemas.sites_pb2 import Roster
from tff_jax_proto.sites import kits, rosters
from tff_jax_proto.sites.circles import MOST_SITES
from tff_jax_proto.sites.kits import AUTHORITY, SERVER, SITE, Kit

_VALIDITY = datetime.timedelta(days=3653)  # Of the authority, and of all that it signs.
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9_][a-z0-9_.-]*)):(?P<port>[0-9]{1,5})",
    re.IGNORECASE | re.ASCII,
)

_PrivateKey = ec.EllipticCurvePrivateKey


def provision(
    folder: Path, address: str | None, added: Sequence[str], removed: Sequence[str]
) -> list[str]:
    """Makes or updates the kits in `folder`. A site that is there already keeps its key.

    Every kit in the folder gets the new roster. The other sites will have it from the server.

    Args:
        folder: Has a subfolder for each kit.
        address: The server's, as HOST:PORT. By default it stays as it is.
        added: The names of new sites.
        removed: The names of sites to take off the roster.

    Returns:
        The names of the kits that must be handed out.
    """
    # Everything is checked first, so that a bad request changes nothing.
    authority = _existing_authority(folder)
    if authority and not address:
        address = authority.address
    if not address:
        raise ValueError(f"{folder} has no kits yet. Give --server HOST:PORT to make them.")
    host = host_in(address)
    old_roster = authority.roster() if authority else None
    if old_roster is None:
        old_roster = Roster()
    sites = _remaining_sites(old_roster, removed)
    new_sites = [name for name in dict.fromkeys(added) if name not in sites]
    _check_names([*sites, *new_sites])

    if authority is None:
        authority = _new_authority(folder / AUTHORITY, address)
    for name in new_sites:
        sites[name] = _issue(authority, folder / name, SITE)
    has_moved = authority.address != address
    if has_moved or not (folder / SERVER / kits.KEY).exists():
        server = _issue(authority, folder / SERVER, SERVER, host)
    else:
        server = old_roster.server or kits.fingerprint(Kit(folder / SERVER, SERVER).certificate)

    roster = Roster(serial=old_roster.serial + 1, server=server, sites=sites)
    roster = rosters.signed(roster, authority.key)
    sites_here = [name for name in sites if (folder / name).is_dir()]
    for name in AUTHORITY, SERVER, *sites_here:
        kits.write_settings(folder / name, address, roster)
    return [SERVER, *(name for name in sites_here if name in new_sites or has_moved)]


def host_in(address: str) -> str:
    """Returns the host of an address, or refuses an address that is not HOST:PORT."""
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found["port"]) < 2**16:
        raise ValueError(
            "An address must be HOST:PORT, such as fl.example.org:8443, 10.0.0.1:8443 or "
            f"[::1]:8443; got {address!r}."
        )
    return found["ipv6"] or found["host"]


def _existing_authority(folder: Path) -> Kit | None:
    """Returns the authority's kit, or `None` if the folder has no kits yet."""
    if (folder / AUTHORITY).exists():
        return Kit(folder / AUTHORITY, AUTHORITY)
    if folder.exists() and any(folder.glob(f"*/{kits.SETTINGS}")):
        raise FileExistsError(
            f"{folder} has kits but no {AUTHORITY}/. Put that folder back, or use an empty one."
        )
    return None


def _remaining_sites(roster: Roster, removed: Sequence[str]) -> dict[str, str]:
    """Returns the fingerprints of the sites that stay, by name."""
    sites = dict(sorted(roster.sites.items()))
    unknown = sorted(set(removed) - sites.keys())
    if unknown:
        listed = ", ".join(sites) or "none"
        raise ValueError(f"There is no site {unknown[0]!r}. The sites are: {listed}.")
    return {name: fingerprint for name, fingerprint in sites.items() if name not in removed}


def _check_names(names: list[str]) -> None:
    """Refuses too many sites, or a name that can't be both a certificate's and a folder's."""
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


def _new_authority(folder: Path, address: str) -> Kit:
    """Writes the kit of a new authority, whose certificate is signed by itself."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = f"tff-jax authority {x509.random_serial_number() % 16**16:016x}"
    certificate = (
        _certificate_builder(name, key)
        .issuer_name(_common_name(name))
        .not_valid_after(datetime.datetime.now(datetime.UTC) + _VALIDITY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    _write_keys(folder, key, certificate, issuer=certificate)
    kits.write_settings(folder, address, Roster())
    return Kit(folder, AUTHORITY)


def _issue(authority: Kit, folder: Path, role: str, host: str | None = None) -> str:
    """Writes a party's new key and certificate, and returns the certificate's fingerprint.

    A certificate can be used only in its role, so no site can pass for the server.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    issuer = authority.certificate
    builder = (
        _certificate_builder(folder.name, key)
        .issuer_name(issuer.subject)
        .not_valid_after(issuer.not_valid_after_utc)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([kits.USAGES[role]]), critical=True)
    )
    if host:
        names = x509.SubjectAlternativeName([_general_name(host)])
        builder = builder.add_extension(names, critical=False)
    certificate = builder.sign(authority.key, hashes.SHA256())
    _write_keys(folder, key, certificate, issuer)
    return kits.fingerprint(certificate)


def _certificate_builder(name: str, key: _PrivateKey) -> x509.CertificateBuilder:
    """Begins a certificate. It is valid from yesterday, since the parties' clocks may differ."""
    yesterday = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject_name=_common_name(name), public_key=key.public_key())
    return builder.serial_number(x509.random_serial_number()).not_valid_before(yesterday)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write_keys(
    folder: Path, key: _PrivateKey, own: x509.Certificate, issuer: x509.Certificate
) -> None:
    """Writes a kit's PEM files. The key's file is closed to other users before it has the key."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    (folder / kits.KEY).touch(0o600)
    (folder / kits.KEY).chmod(0o600)
    for name, content in kits.pems_of(key, own, issuer).items():
        write_atomically(folder / name, content)
