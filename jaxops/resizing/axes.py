"""Which axes `resize` works on when the caller names none. It never guesses a layout."""

from typing import Any

from jaxops.core.arguments import Length
from layouts.arrays import pillow_modes

_MAX_COLOURS = 4
_SHORT_AXIS = 16


def implied_axes(
    shape: tuple[Length, ...], count: int | None, call: str, spatial: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """The `count` axes to resize; None stands for height and width. `call` is quoted in the error.

    `spatial` lists the spatial axes of data whose layout names them.
    """
    rank = len(shape)
    if count == rank:
        return tuple(range(rank))
    if spatial is not None:
        if count in (None, len(spatial)):
            return spatial
        raise ValueError(
            f"{call} does not match the spatial axes {spatial} of logical shape {shape}; "
            "give one entry for each, or pass axes"
        )
    if count is None and rank == 2 and not _may_be_a_signal(shape):
        return 0, 1
    resized = 2 if count is None else count
    if 0 < resized < rank and (count is not None or rank <= 4) and _ends_in_colour(shape):
        return tuple(range(rank - 1 - resized, rank - 1))
    if resized > rank and count is not None:
        raise ValueError(f"{call} has {count} entries, but x has shape {shape}; give one per resized axis")
    if rank == 2:
        both = call if count is None else "(height, width)"
        raise ValueError(
            f"axes is needed, as {call} does not say which axes of shape {shape} to resize:"
            f"\n  a grey image:   resize(x, {both}, axes=(0, 1))"
            f"\n  channels first: resize(x, {call}, axes=(1,))"
            f"\n  channels last:  resize(x, {call}, axes=(0,))"
        )
    resized = max(min(resized, rank), 1)
    label = "channels first" if resized < rank else "no channels"
    calls = f"\n  {label}: resize(x, {call}, axes={tuple(range(rank - resized, rank))})"
    if resized < rank:
        calls += f"\n  channels last:  resize(x, {call}, axes={tuple(range(rank - resized - 1, rank - 1))})"
    raise ValueError(f"axes is needed, as {call} does not say which axes of shape {shape} to resize:{calls}")


def pillow_axes(x: Any) -> tuple[int, ...] | None:
    """The height and width axes, if `x` is a Pillow image or a list of them."""
    if not pillow_modes(x):
        return None
    return (1, 2) if isinstance(x, list | tuple) else (0, 1)


def _may_be_a_signal(shape: tuple[Length, ...]) -> bool:
    """Whether an array of rank 2 is as likely to be stereo sound, or a list of points, as a grey image."""
    length = shape[0]
    return _ends_in_colour(shape) and (not isinstance(length, int) or length > _SHORT_AXIS)


def _ends_in_colour(shape: tuple[Length, ...]) -> bool:
    colours, neighbour = shape[-1], shape[-2]
    if not isinstance(colours, int) or colours > _MAX_COLOURS:
        return False
    if not isinstance(neighbour, int):
        return True  # Channel counts are fixed, so a symbolic length beside a short one is a width.
    # (N, 2048, 8, 4) is more likely a small channels-first feature map than a sliver of an image.
    before = shape[-3] if len(shape) > 2 else 0
    feature_map = neighbour <= _SHORT_AXIS and (not isinstance(before, int) or before > _SHORT_AXIS)
    return colours < neighbour and not feature_map
