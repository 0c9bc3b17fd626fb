"""Moving data between lanes: permutes by run-time indices, and transposes in registers."""

from collections.abc import Sequence

from jaxops.codegen.targets import Permute
from jaxops.codegen.values import Value, select, unsigned

_SEGMENT_BYTES = 16  # x86 shuffles are cheapest within these parts of a register


def permute(instruction: Permute, sources: Sequence[Value], indices: Value) -> Value:
    """`concatenate(sources)[indices]`. Each is one register, and indices are as wide as elements."""
    code, dtype, unit = indices.code, sources[0].dtype, unsigned(instruction.unit)
    parts, group_size = dtype.itemsize // instruction.unit, len(instruction.intrinsics)
    result = None
    for start in range(0, len(sources), group_size):
        group = [source.view(unit) for source in sources[start : start + group_size]]
        first = start * (indices.lanes or 1)
        # An element of several units needs an index for each of them.
        places = [1 << 8 * instruction.unit * part for part in range(parts)]
        units = (indices - first) * (parts * sum(places)) + sum(i * place for i, place in enumerate(places))
        name, picks = instruction.intrinsics[len(group) - 1], units.view(unit)
        operands = (group[0], picks, group[1]) if "vpermi2var" in name else (*group, picks)
        picked = code.call(f"llvm.{name}", *operands, like=picks).view(dtype)
        result = picked if result is None else select(indices >= first, picked, result)
    assert result is not None
    return result


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix whose rows are vectors."""
    lanes = len(rows)
    size = min(lanes, _SEGMENT_BYTES // rows[0].dtype.itemsize)
    segments = lanes // size
    # Interleaving the two halves of a list, log2(size) times over, transposes each segment.
    zips = [
        [
            segment * size + half * size // 2 + lane // 2 + lane % 2 * lanes
            for segment in range(segments)
            for lane in range(size)
        ]
        for half in (0, 1)
    ]
    groups = [list(rows[start : start + size]) for start in range(0, lanes, size)]
    for _ in range(size.bit_length() - 1):
        groups = [[g[i].shuffle(z, g[i + size // 2]) for i in range(size // 2) for z in zips] for g in groups]
    # Separating even from odd, log2(segments) times over, transposes the matrix of segments.
    unzips = [[lane for lane in range(2 * lanes) if lane // size % 2 == parity] for parity in (0, 1)]
    groups = [list(each) for each in zip(*groups, strict=True)]
    for _ in range(segments.bit_length() - 1):
        groups = [[g[i].shuffle(z, g[i + 1]) for z in unzips for i in range(0, segments, 2)] for g in groups]
    return [group[segment] for segment in range(segments) for group in groups]
