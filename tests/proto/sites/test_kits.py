"""`tff-jax provision`, and reading a kit."""

import json
import shutil
import ssl

import pytest

from tff_jax._cli import main
from tff_jax_proto.sites import kits

FIRST = "--server fl.example.org:8443 --site east --site west"


@pytest.fixture
def provision(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(["provision", *line.split()]) == status
        return "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_party_has_its_own_key_that_only_it_can_read(provision, tmp_path):
    assert "kits/server, kits/east, kits/west" in provision(FIRST)
    keys = sorted(tmp_path.glob("kits/*/key.pem"))
    assert [key.parent.name for key in keys] == ["authority", "east", "server", "west"]
    assert len({key.read_bytes() for key in keys}) == 4
    assert {(key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) for key in keys} == {
        (0o600, 0o700)
    }
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain("kits/east/certificate.pem", keys[1])
    assert list(kits.Kit("kits/east", kits.SITE).sites()) == ["east", "west"]


def test_adding_and_removing_gives_the_other_sites_only_a_new_roster(provision, tmp_path):
    provision(FIRST)
    before = contents(tmp_path / "kits/east")
    assert "alone: kits/server, kits/north\n" in provision("--site north --site east --remove west")
    after = contents(tmp_path / "kits/east")
    assert [path.name for path in after if after[path] != before[path]] == ["kit.json"]
    for name, role in ("server", kits.SERVER), ("east", kits.SITE):
        roster = kits.Kit(f"kits/{name}", role).roster()
        assert (roster.serial, sorted(roster.sites)) == (2, ["east", "north"])


def test_a_roster_that_was_edited_is_refused(provision, tmp_path):
    provision(FIRST)
    path = tmp_path / "kits/server/kit.json"
    content = json.loads(path.read_text())
    del content["roster"]["sites"]["west"]
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="not the one that the authority signed"):
        kits.Kit("kits/server", kits.SERVER).roster()


def test_the_server_can_move(provision):
    provision(FIRST)
    certificate = kits.Kit("kits/east", kits.SITE).certificate
    provision("--server [::1]:9000")
    east = kits.Kit("kits/east", kits.SITE)
    assert (east.address, east.certificate) == ("[::1]:9000", certificate)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--site ../up", "letters, digits"),
        ("--site Server", "is taken"),
        ("--site EAST", "is taken"),
        ("--remove south", "There is no site 'south'. The sites are: east, west"),
        ("--remove east --remove west", "from 1 to 100 sites"),
        ("--server https://host:1", "must be HOST:PORT"),
        ("--server host:70000", "must be HOST:PORT"),
        ("--site a --out new", "Give --server"),
    ],
)
def test_a_bad_request_changes_nothing(provision, tmp_path, line, cause):
    provision(FIRST)
    before = contents(tmp_path)
    assert cause in provision(line, 1)
    assert contents(tmp_path) == before


def test_kits_whose_authority_is_elsewhere_are_not_overwritten(provision):
    provision(FIRST)
    shutil.move("kits/authority", "safe")
    assert "Put that folder back" in provision(FIRST, 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("kit.json", "[]", "kit.json is damaged"),
        ("kit.json", json.dumps({"version": 3}), "from a newer tff-jax"),
        ("key.pem", "", "can't be read"),
        ("authority.pem", None, "another authority's"),
    ],
)
def test_a_damaged_kit_is_named(provision, tmp_path, name, content, cause):
    provision(FIRST)
    provision(f"{FIRST} --out other")
    other = (tmp_path / "other/east" / name).read_text()
    (tmp_path / "kits/east" / name).write_text(other if content is None else content)
    with pytest.raises(ValueError, match=cause):
        kits.Kit("kits/east", kits.SITE)


def test_tls_gets_only_the_certificates_that_were_checked(provision, tmp_path):
    provision(FIRST)
    provision(f"{FIRST} --out other")
    before, path = kits.Kit("kits/east", kits.SITE).pems, tmp_path / "kits/east/authority.pem"
    both = path.read_bytes() + (tmp_path / "other/east/authority.pem").read_bytes()
    path.write_bytes(both.replace(b"\n", b"\r"))
    assert kits.Kit("kits/east", kits.SITE).pems == before


def test_a_key_that_others_can_read_is_warned_of(provision, tmp_path):
    provision(FIRST)
    (tmp_path / "kits/east/key.pem").chmod(0o644)
    with pytest.warns(UserWarning, match="Run: chmod 600 kits/east/key.pem"):
        kits.Kit("kits/east", kits.SITE)
