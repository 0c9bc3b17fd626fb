"""Prints each lower bound of pyproject.toml as a pin for pip."""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
groups = [
    settings["build-system"]["requires"],
    settings["project"]["dependencies"],
    *settings["project"]["optional-dependencies"].values(),
]
for requirement in sorted({each for group in groups for each in group}):
    if bound := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
    elif not re.fullmatch(r"[\w.-]+", requirement):
        raise SystemExit(f"cannot find the lower bound of {requirement!r}; write it as NAME>=VERSION")
