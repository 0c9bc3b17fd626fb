"""The scripts that fit the planners' prices still understand the planners, and their stored timings."""

import pytest

from benchmarks.tuning.command import main
from benchmarks.tuning.fit_cpu import CpuModel
from benchmarks.tuning.fit_gpu import GpuModel


@pytest.mark.parametrize("model", [CpuModel(), GpuModel()], ids=lambda model: model.platform)
def test_a_fit_reports_every_term(model, capsys):
    main(model, ["fit", "--problems=4"])
    report = capsys.readouterr().out
    assert "nan" not in report
    for term in model.prices:
        assert f"| {term} |" in report
