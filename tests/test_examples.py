import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *options):
    result = subprocess.run([sys.executable, EXAMPLES / name, *options], text=True, capture_output=True)
    assert result.returncode == 0 and "unoptimized" not in result.stderr, result.stderr
    return result.stdout


def last_number_printed(name, *options):
    return float(output_of(name, *options).split()[-1])


def test_two_processes_train_as_one_does():
    outputs = (output_of("train_distributed.py", "--steps=8", f"--processes={count}") for count in (1, 2))
    one, two = (list(map(float, re.findall(r"loss (\S+)", output))) for output in outputs)
    assert len(one) == 8 and one[-1] < 0.6 * one[0]
    assert two == pytest.approx(one, abs=1e-5)


def test_the_ported_head_gives_the_logits_of_torch():
    pytest.importorskip("torch")
    assert last_number_printed("port_torch_head.py") < 1e-4


def test_the_flax_model_learns():
    pytest.importorskip("flax")
    assert last_number_printed("train_flax.py", "--steps=40") > 0.9  # Always saying "background" gets 0.7.
