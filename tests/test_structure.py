import ast
import collections
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {"layouts": ("jaxops", "fusion_rules"), "jaxops": ("fusion_rules",), "fusion_rules": ()}
# A folder imports only from those before it.
FOLDERS = {
    "jaxops": "core codegen runtime quantization elementwise reordering resizing conventions layers",
    "fusion_rules": "graph rewriting analysis fusing rules report optimizing int8",
}
MAX_FILES = 15
DISTRIBUTIONS = {
    "PIL": "pillow",
    "absl": "absl-py",
    "cv2": "opencv-python-headless",
    "huggingface_hub": "huggingface-hub",
    "skimage": "scikit-image",
    "tensorflow": "tensorflow-cpu",
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way_and_keep_to_public_jax(package):
    for path in (ROOT / package).rglob("*.py"):
        legacy = () if path.name == "jax_compat.py" else ("jax.core", "jax.extend", "jax.interpreters")
        for name in imported_names(path):
            assert not name.startswith(("jax._src", *legacy, *FORBIDDEN[package])), f"{path} imports {name}"


@pytest.mark.parametrize("package", FOLDERS)
def test_imports_run_one_way_between_folders(package):
    order = FOLDERS[package].split()
    assert {path.parent.name for path in (ROOT / package).glob("*/*.py")} == set(order)
    for place, folder in enumerate(order):
        allowed = tuple(f"{package}.{each}." for each in order[: place + 1])
        for path in (ROOT / package / folder).rglob("*.py"):
            for name in imported_names(path):
                assert not f"{name}.".startswith(f"{package}.") or f"{name}.".startswith(allowed), (
                    f"{path} imports {name}"
                )


def test_no_folder_is_crowded():
    paths = (path for package in FORBIDDEN for path in (ROOT / package).rglob("*.py"))
    counts = collections.Counter(path.parent for path in paths if path.name != "__init__.py")
    assert max(counts.values()) <= MAX_FILES, counts.most_common(3)


def packages_imported_by(*paths):
    names = {name.partition(".")[0] for path in paths for name in imported_names(path)}
    return {DISTRIBUTIONS.get(name, name) for name in names - sys.stdlib_module_names - set(FORBIDDEN)}


def packages_installed_with(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    return {each.partition(">=")[0] for each in project["dependencies"] + optional}


def test_the_library_depends_on_what_it_imports_and_on_nothing_else():
    paths = [path for package in FORBIDDEN for path in (ROOT / package).rglob("*.py")]
    assert packages_imported_by(*paths) | {"jaxlib"} == packages_installed_with()


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_says_what_to_install(path):
    (words,) = re.findall(r"pip install (.*)", path.read_text())
    named = packages_installed_with(*re.findall(r"\[(\w+)\]", words)) | set(words.split())
    assert packages_imported_by(path) <= named


def test_make_bench_installs_what_the_benchmarks_import():
    (extras,) = re.findall(r"^bench: \$\(call extras,(.*)\)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    imported = packages_imported_by(*(ROOT / "benchmarks").rglob("*.py")) - {"benchmarks"}
    assert imported <= packages_installed_with(*extras.split())


def test_ci_pins_every_lower_bound():
    pins = subprocess.check_output([sys.executable, ROOT / ".ci/lower_bounds.py"], text=True).split()
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert set(pins) == {f"{name}=={version}" for name, version in bounds}
