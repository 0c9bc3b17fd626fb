import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.resizing import pieces
from jaxops.resizing.taps import TapTable


@pytest.fixture(autouse=True, params=[4, 2**16])
def piece_size(request, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", request.param)


@st.composite
def tables(draw):
    """Windows in any order, with gaps, and some hanging over an end."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    inputs, outputs, taps = (draw(st.integers(1, 9)) for _ in range(3))
    weights = rng.integers(-1, 2, (outputs, taps)) * rng.random((outputs, taps))
    return TapTable(inputs, rng.integers(-taps - 1, inputs + 2, outputs), weights)


def dense(table, repeat_edges=False):
    matrix = np.zeros((table.output_length, table.input_length))
    for (output, tap), weight in np.ndenumerate(table.weights):
        index = table.first[output] + tap
        if repeat_edges or 0 <= index < table.input_length:
            matrix[output, np.clip(index, 0, table.input_length - 1)] += weight
    return matrix


@given(tables())
def test_trimming_keeps_the_map_and_stays_inside(table):
    trimmed = table.trimmed()
    np.testing.assert_array_equal(dense(trimmed), dense(table))
    assert trimmed.indices.min() >= 0 and trimmed.indices.max() < table.input_length


@given(tables())
def test_transposing(table):
    np.testing.assert_array_equal(dense(table.trimmed().transposed()), dense(table).T)


@given(tables())
def test_repeating_edges(table):
    np.testing.assert_allclose(dense(table.repeating_edges()), dense(table, repeat_edges=True), atol=1e-14)
