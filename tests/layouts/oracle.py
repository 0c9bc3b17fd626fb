"""Each layout's memory order, written out apart from the library's table."""

import numpy as np

import layouts


def feature_blocks(n):
    return lambda b, f, *space: (b, f // n, *space, f % n)


def batch_and_feature_blocks(b, f, *space):
    return b // 16, f // 16, *space, b % 16, f % 16


POSITIONS = {
    "bfyx": lambda b, f, y, x: (b, f, y, x),
    "byxf": lambda b, f, y, x: (b, y, x, f),
    "yxfb": lambda b, f, y, x: (y, x, f, b),
    **{f"b_fs_yx_fsv{n}": feature_blocks(n) for n in (4, 8, 16, 32)},
    "fs_b_yx_fsv32": lambda b, f, y, x: (f // 32, b, y, x, f % 32),
    "bs_fs_yx_bsv16_fsv16": batch_and_feature_blocks,
    "bfzyx": lambda b, f, z, y, x: (b, f, z, y, x),
    "bzyxf": lambda b, f, z, y, x: (b, z, y, x, f),
    **{f"b_fs_zyx_fsv{n}": feature_blocks(n) for n in (8, 16, 32)},
    "bs_fs_zyx_bsv16_fsv16": batch_and_feature_blocks,
}
FLAT = [name for name in POSITIONS if "z" not in name]
VOLUMES = [name for name in POSITIONS if "z" in name]


def physical(x, layout, spare=0):
    """`x`, which is in logical order, stored element by element with `spare` in the other lanes."""
    position = POSITIONS[layout]
    # No block is longer than 32, so these indices reach the last lane of each.
    lanes = [int(np.max(each)) + 1 for each in position(*np.indices((32, 32, 1, 1, 1)[: x.ndim]))]
    places = position(*np.indices(x.shape, sparse=True))
    shape = [int(each.max()) + 1 for each in places]
    data = np.full(shape[: x.ndim] + lanes[x.ndim :], spare, x.dtype)
    data[places] = x
    return data


def numbered(shape, dtype="float32"):
    """Non-zero values, distinct as far as the dtype allows."""
    count = np.arange(np.prod(shape)).reshape(shape)
    return (count % {1: 127, 2: 251}.get(np.dtype(dtype).itemsize, 2**24 - 1) + 1).astype(dtype)


def with_junk(x, layout, junk=np.nan):
    return layouts.Blocked(physical(x, layout, junk), layout, x.shape)
