"""The shape of the project: who may import whom, and what is public."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import tff_jax as tff
from helpers import DATA
from tff_jax import _cli

ROOT = Path(__file__).parent.parent
MADE_FOR_YOU = ["Algorithm", "FederatedData", "Model", "Task", "XlaValue"]
LAYERS = ["proto/tff_jax_proto", "executor/tff_jax_executor", "tff_jax"]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


@pytest.mark.parametrize("layer", range(3))
def test_imports_point_only_downwards(layer):
    above = {Path(folder).name for folder in LAYERS[layer + 1 :]}
    found = list(imports(LAYERS[layer]))
    assert found
    assert not [pair for pair in found if pair[1].split(".")[0] in above]


def test_only_one_module_reaches_outside_jaxs_public_api():
    private = {
        name
        for folder in LAYERS
        for name, module in imports(folder)
        if module.startswith(("jaxlib", "jax._src"))
    }
    assert private == {"xla_client.py"}


def describe(name, value):
    if inspect.ismodule(value):
        for inner in value.__all__:
            yield from describe(f"{name}.{inner}", getattr(value, inner))
    elif not getattr(value, "__module__", "").startswith("tff_jax"):
        yield name
    elif inspect.isclass(value):
        members = {*dir(value), *getattr(value, "__dataclass_fields__", ())} - {*dir(tuple)}
        yield f"{name}: {' '.join(sorted(m for m in members if not m.startswith('_')))}".strip()
        if inspect.isfunction(value.__init__) and name.rpartition(".")[2] not in MADE_FOR_YOU:
            yield from describe(f"{name}.__init__", value.__init__)
    else:
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        yield name + re.sub(r"<function.*?>", "...", str(inspect.Signature(bare)))


def interface():
    yield from describe("tff_jax", tff)
    for name, command in sorted(_cli.command.commands.items()):
        for param in command.params:
            default = param.default if isinstance(param.default, str | int | float) else ""
            yield f"tff-jax {name} {' '.join(param.opts)} {default or ''}".strip()


def test_the_public_names_and_flags_are_pinned():
    """A released line may gain optional parts, but never lose or change one."""
    assert list(interface()) == (DATA / "interface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["", "aggregators", "data", "learning"])
def test_every_public_name_is_listed_and_documented(name):
    module = getattr(tff, name) if name else tff
    public = {name for name in dir(module) if not name.startswith("_")}
    assert public == set(module.__all__)
    reference = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in public if f"`{name}" not in reference]


def test_the_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), (page.name, path)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()
