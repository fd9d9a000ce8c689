import ast
from pathlib import Path

import pytest

import lispr_wrappers

PACKAGE = Path(lispr_wrappers.__file__).parent
LAYERS = [
    {"spaces", "safety"},
    {"sources", "predictor"},
    {"gating", "logs", "storage"},
    {"teacher", "tabular"},
    {"wrappers", "lifelong"},
    {"sb3"},
    {"policies", "envs"},
    {"evaluation"},
    {"training", "publishing"},
    {"recipes"},
    {"reporting", "benchmark"},
    {"cli"},
]
PACKAGES = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def list_imports(directory, exempt=()):
    files = [file for file in (PACKAGE / directory).rglob("*.py") if file not in exempt]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]


@pytest.mark.parametrize("directory", PACKAGES)
def test_imports_follow_the_layer_order(directory):
    depth = [directory in layer for layer in LAYERS].index(True)
    used = {name.split(".")[1] for name in list_imports(directory) if name.startswith("lispr_wrappers.")}
    assert used <= {directory}.union(*LAYERS[:depth])


@pytest.mark.parametrize(
    "directory", ["spaces", "safety", "sources", "predictor", "gating", "teacher", "wrappers", "tabular", "lifelong"]
)
def test_the_method_does_not_import_sb3(directory):
    names = list_imports(directory, exempt=[PACKAGE / "sources" / "adapters" / "sb3_file.py"])
    assert not [name for name in names if name.startswith(("stable_baselines3", "sb3_contrib"))]


def test_every_public_name_loads():
    assert [getattr(lispr_wrappers, name).__name__ for name in lispr_wrappers.__all__] == lispr_wrappers.__all__
