import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {"layouts": ("jaxops", "fusion_rules"), "jaxops": ("fusion_rules",), "fusion_rules": ()}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way_and_keep_to_public_jax(package):
    for path in (ROOT / package).rglob("*.py"):
        legacy = () if path.name == "jax_compat.py" else ("jax.core", "jax.interpreters")
        for name in imported_names(path):
            assert not name.startswith(("jax._src", *legacy, *FORBIDDEN[package])), f"{path} imports {name}"
