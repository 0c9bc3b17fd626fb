import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
THEIR_CODE = "print('theirs ran')\n"


def run(folder, path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(path)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)


def assert_names(result, culprit, remedy):
    message = result.stderr.splitlines()[-1]
    assert message.startswith("ImportError: jaxops needs its own package `layouts`"), result.stderr
    assert str(culprit) in message and remedy in message


@pytest.fixture
def site(tmp_path):
    """An installation without our `layouts`, which an editable one also keeps off sys.path."""
    (tmp_path / "site").mkdir()
    for package in ("jaxops", "fusion_rules"):
        (tmp_path / "site" / package).symlink_to(ROOT / package)
    return tmp_path / "site"


@pytest.mark.parametrize("code", ["import jaxops", "import fusion_rules", "import layouts, jaxops"])
@pytest.mark.parametrize("name", ["layouts.py", "layouts/__init__.py"])
def test_a_module_of_the_same_name_is_named_and_not_run(tmp_path, name, code):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(THEIR_CODE)
    result = run(tmp_path, ROOT, "-c", code)
    assert_names(result, tmp_path / name, "Rename")
    assert result.stdout.count("theirs ran") == code.count("layouts")


def test_a_script_named_layouts(tmp_path):
    (tmp_path / "layouts.py").write_text(THEIR_CODE + "import jaxops")
    result = run(tmp_path, ROOT, "layouts.py")
    assert_names(result, tmp_path / "layouts.py", "Rename")
    assert result.stdout.count("theirs ran") == 1


def test_a_plain_folder_that_hides_an_editable_installation(tmp_path, site):
    (tmp_path / "layouts").mkdir()
    assert_names(run(tmp_path, site, "-c", "import jaxops"), tmp_path / "layouts", "Rename")


def test_a_plain_folder_that_hides_nothing(tmp_path):
    (tmp_path / "layouts").mkdir()
    result = run(tmp_path, ROOT, "-c", "import jaxops")
    assert result.returncode == 0, result.stderr


def test_another_distribution_installed_over_ours(tmp_path, site):
    shutil.copytree(ROOT / "layouts", site / "layouts")
    (site / "layouts" / "__init__.py").write_text(THEIR_CODE)
    assert_names(run(tmp_path, site, "-c", "import fusion_rules"), site / "layouts", "--force-reinstall")
