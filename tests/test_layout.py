"""The shape of the project: who may import whom, and what is public."""

import ast
from pathlib import Path

import pytest

import tff_jax as tff

ROOT = Path(__file__).parent.parent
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


def test_every_public_name_is_listed_and_documented():
    public = {name for name in vars(tff) if not name.startswith("_")}
    assert public == set(tff.__all__)
    reference = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in public if f"`{name}" not in reference]
