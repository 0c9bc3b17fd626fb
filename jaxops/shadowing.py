"""Importing this checks that `layouts`, a name that other code uses too, means our package."""

import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


def _require_our_layouts() -> None:
    file, folders = _location()
    # Another `layouts` is never run, as it may be the very script that is importing us.
    our_module: Any = folders and PathFinder.find_spec("layouts.jax_compat", folders)
    if not our_module:
        raise ImportError(
            f"jaxops needs its own package `layouts`, but {file or ', '.join(folders) or 'another module'} "
            "has the same name and hides it. Rename that, or take its folder off sys.path. "
            "If pip installed it, give jaxops an environment without it"
        )
    if not hasattr(importlib.import_module("layouts"), "Blocked"):
        raise ImportError(
            "jaxops needs its own package `layouts`, but another distribution of that name has replaced or "
            f"removed {Path(our_module.origin).with_name('__init__.py')}. "
            "Uninstall that one, and reinstall jaxops with --force-reinstall"
        )


def _location() -> tuple[str | None, list[str]]:
    """The file and the folders of what `import layouts` gives."""
    if module := sys.modules.get("layouts"):
        return getattr(module, "__file__", None), list(getattr(module, "__path__", ()))
    spec: Any = importlib.util.find_spec("layouts")
    if spec is None:
        raise ModuleNotFoundError("jaxops needs its own package `layouts`; reinstall jaxops", name="layouts")
    return spec.origin, list(spec.submodule_search_locations or ())


_require_our_layouts()
