"""Reads calibration batches once, and checks each."""

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layouts import jax_compat
from layouts.arrays import as_array, is_foreign_array


def checked(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Each batch as a tuple of arguments."""
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if hasattr(batches, "shape") or isinstance(batches, str | Mapping) or not is_iterable:
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}; {_remedy(batches)}"
        )
    first = None
    for number, batch in enumerate(batches):
        arguments = jax.tree.map(_copied, batch if type(batch) is tuple else (batch,))
        first = arguments if first is None else first
        _check(number, arguments, first)
        yield arguments
    if first is None:
        raise ValueError("batches has no batch 0; pass at least one, and not an iterator that is used up")


def batch_size(arguments: tuple[Any, ...]) -> int:
    """The length of the largest array, since a smaller one may be shared by all examples."""
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array) and x.ndim]
    return len(max(arrays, key=lambda x: x.size)) if arrays else 1


def with_examples(arguments: tuple[Any, ...], indices: np.ndarray) -> tuple[Any, ...]:
    size = (batch_size(arguments),)
    return jax.tree.map(lambda x: x[indices] if getattr(x, "shape", ())[:1] == size else x, arguments)


@contextlib.contextmanager
def explaining_failure(number: int, arguments: tuple[Any, ...]) -> Iterator[None]:
    """Adds to an error of the user's function how it was called, which is the usual cause."""
    try:
        yield
    except Exception as error:
        shown = jax.tree.map(lambda x: jax.typeof(x).str_short() if _form(x) else x, arguments)
        call = textwrap.shorten(", ".join(map(str, shown)), 200)
        if number:
            raise ValueError(
                f"batch {number} is {', '.join(map(_described, jax.tree.leaves(arguments)))}, on which fn "
                f"fails with {type(error).__name__}: {error}; leave it out, or pad it like batch 0"
            ) from error
        error.add_note(
            f"to_int8 got this error from batch 0, as fn({call}).\n"
            "  Batches must hold only what fn takes: leave labels out, as in (x for x, _ in batches), "
            "and give single examples a batch axis.\n"
            "  fn must run inference on weights of its own, as functools.partial(model.apply, variables) "
            "does, or an nnx model after model.eval()."
        )
        raise


def _remedy(batches: Any) -> str:
    if isinstance(batches, Mapping) and "version" in batches:
        return "pass a stored calibration by keyword, as calibration="
    if callable(batches):
        return "call it, if it yields them"
    if hasattr(batches, "shape"):
        return "pass [x] for one batch, np.array_split(x, 8) for several, or list(x) for a stack of batches"
    return "pass [x] for one batch, or [(x, y)] for a function of two arguments"


def _copied(leaf: Any) -> Any:
    """Loaders may reuse their buffers."""
    leaf = as_array("a batch", leaf) if is_foreign_array(leaf) else leaf
    return jnp.asarray(leaf.copy()) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _check(number: int, arguments: tuple[Any, ...], earlier: tuple[Any, ...]) -> None:
    structure: Any = jax.tree.structure(arguments)
    if structure != jax.tree.structure(earlier):
        raise ValueError(
            f"batch {number} has the structure {structure}, but earlier batches have "
            f"{jax.tree.structure(earlier)}; give every batch the same arguments"
        )
    for (path, x), other in zip(jax.tree.leaves_with_path(arguments), jax.tree.leaves(earlier), strict=True):
        name = f"batch {number}" + (f" at {jax.tree_util.keystr(path)}" if structure.num_leaves > 1 else "")
        if isinstance(x, jax_compat.Tracer):
            raise TypeError(f"{name} is traced; call to_int8 outside jit, vmap and grad")
        if _form(x) != _form(other):
            raise ValueError(
                f"{name} is {_described(x)}, but earlier batches are {_described(other)}; "
                "only the lengths of axes may differ"
            )
        if isinstance(x, jax.Array) and not x.size:
            raise ValueError(f"{name} is empty, with shape {x.shape}; leave it out")
        is_real = isinstance(x, float) or (isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact))
        if is_real and not np.isfinite(np.asarray(x)).all():
            raise ValueError(f"{name} holds a NaN or an infinity; calibrate on finite data")


def _form(x: Any) -> Any:
    return (x.ndim, x.dtype) if isinstance(x, jax.Array) else None


def _described(x: Any) -> str:
    return f"{x.dtype} of shape {x.shape}" if isinstance(x, jax.Array) else repr(x)
