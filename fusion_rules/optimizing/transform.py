"""`optimize`."""

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, overload

import jax

import jaxops
from fusion_rules.graph.equations import has_custom_vjp
from fusion_rules.optimizing import tracing
from fusion_rules.optimizing.eager import run_eagerly
from fusion_rules.optimizing.finishing import emit, rebind_bodies
from fusion_rules.optimizing.tracing import Traced
from fusion_rules.report.report import LayerPrecision
from fusion_rules.rewriting.engine import Engine, Record
from fusion_rules.rewriting.rules import Rule, RuleSet
from fusion_rules.rules import DEFAULT_RULES, NETWORK_FLAGS
from fusion_rules.rules.choose_layout import requested_layout
from fusion_rules.rules.upstream import FSV32_NETWORK
from jaxops.core import arguments
from jaxops.core.derivatives import with_derivatives_of, with_gradients_of
from layouts import Layout, jax_compat
from layouts.backends import current_backend

Function = TypeVar("Function", bound=Callable[..., Any])

_NEEDS_VALUES = (
    arguments.TracedArgument,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass(frozen=True)
class Optimization:
    """A function and the settings of the pass."""

    fn: Callable[..., Any]
    rules: RuleSet
    network_flags: tuple[str, ...] = ()
    layout: Layout | None = None
    _warnings: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"fn must be callable, got {type(self.fn).__name__}; pass the function, not its result"
            )

    def engine(self, traced: Traced, records: list[Record] | None = None) -> Engine:
        has_effects = not jax_compat.allows_custom_derivative(traced.program)
        reason = "the function has side effects, so its derivatives cannot come from a second copy of it"
        return Engine(self.rules, reason if has_effects else None, records)

    def for_call(self, args: Any, kwargs: Any) -> "Optimization":
        return self

    def precisions(self, engine: Engine) -> tuple[tuple[LayerPrecision, ...], float | None]:
        """What `to_int8` made of each layer, and the error."""
        return (), None

    @contextlib.contextmanager
    def rewritten(self, traced: Traced, engine: Engine) -> Iterator[Callable[..., Sequence[Any]]]:
        """The program as a function of `traced.arrays`, for use within the `with` block."""
        graph = traced.read(self.network_flags, self.layout)
        engine.run(graph)
        emit(graph)
        rebind_bodies(graph, is_eager=not jax_compat.is_staging())
        original = functools.partial(jax_compat.eval_jaxpr, traced.program.jaxpr, ())
        yield graph.evaluate if graph.is_changed else original
        graph.discard()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            traced = tracing.trace(self.fn, args, kwargs)
        except _NEEDS_VALUES:
            traced, reason = None, "the function reads array values"
        except tracing.ChangesArguments as error:
            traced, reason = None, str(error)
        if traced is None:
            result = self.fn(*args, **kwargs)  # Under jit this raises the same error, with a plain traceback.
            if reason not in self._warnings:
                self._warnings.add(reason)
                logging.getLogger(__name__).warning("%r ran unoptimized: %s.", self.fn, reason)
            return result
        engine = self.engine(traced)
        with self.rewritten(traced, engine) as run:
            if not jax_compat.is_staging() and all(map(_is_concrete, traced.arrays)):
                results = run_eagerly(jax.make_jaxpr(run)(*traced.arrays), traced.arrays)
            elif engine.changed_derivatives:
                results = self._with_original_derivatives(run, traced)
            else:
                results = list(run(*traced.arrays))
        # Those that are constant may be NumPy arrays by now.
        return traced.rebuild([x if isinstance(x, jax.Array) else jax.numpy.asarray(x) for x in results])

    def _with_original_derivatives(self, run: Callable[..., Any], traced: Traced) -> list[Any]:
        backend = current_backend()
        chosen = [index for index, array in enumerate(traced.arrays) if not _is_concrete(array)]
        # JAX may call the rule after the enclosing trace has ended, so it must not hold that trace's values.
        known = replace(traced, arrays=[x if _is_concrete(x) else None for x in traced.arrays])

        def exact(*arrays: Any) -> Sequence[Any]:
            engine = Engine(self.rules, "derivatives are being taken")
            with jaxops.backend(backend), self.rewritten(known, engine) as run_exactly:
                return run_exactly(*_with(known.arrays, chosen, arrays))

        is_mapped_vjp = any(map(jax_compat.is_mapped, traced.arrays)) and has_custom_vjp(traced.program.eqns)
        paired = with_gradients_of if is_mapped_vjp else with_derivatives_of
        optimized = paired(exact, lambda *arrays: run(*_with(known.arrays, chosen, arrays)))
        return optimized(*(traced.arrays[index] for index in chosen))


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax_compat.Tracer)


def _with(arrays: Sequence[Any], indices: Iterable[int], replacements: Sequence[Any]) -> list[Any]:
    replaced = dict(zip(indices, replacements, strict=True))
    return [replaced.get(index, array) for index, array in enumerate(arrays)]


@overload
def optimize(
    fn: Function, *, rules: Iterable[Rule] = ..., layout: str | None = ..., network_flags: Iterable[str] = ...
) -> Function: ...
@overload
def optimize(
    *, rules: Iterable[Rule] = ..., layout: str | None = ..., network_flags: Iterable[str] = ...
) -> Callable[[Function], Function]: ...
def optimize(
    fn: Any = ...,
    *,
    rules: Iterable[Rule] = DEFAULT_RULES,
    layout: str | None = None,
    network_flags: Iterable[str] = (),
) -> Any:
    """`fn` with its ops fused and folded. It keeps its pytrees, shapes, dtypes, effects and derivatives.

    Values differ only by the order of a sum and by fewer roundings, so what is exact stays exact. A replaced
    `jax.image.resize` keeps a NaN local. Put `jax.jit` around the result: without it, each call traces again.

    >>> fast = jax.jit(optimize(preprocess))

    Args:
      fn: a function that `jax.jit` could trace. Array arguments are traced; other leaves pass through.
        Without it, `optimize` returns a decorator.
      rules: the rules in order of priority, such as `DEFAULT_RULES.without("fold-pad")`.
      layout: the layout for regions of convolutions and pools on a CPU, instead of `choose-layout`'s pick:
        "byxf", "b_fs_yx_fsv4", "b_fs_yx_fsv8", "b_fs_yx_fsv16", "b_fs_yx_fsv32" or "fs_b_yx_fsv32".
      network_flags: facts about the whole network that guards read. The only one is "fs_b_yx_fsv32_network".
    """
    rules = RuleSet(rules)
    is_one = isinstance(network_flags, str) or not isinstance(network_flags, Iterable)
    listed = [network_flags] if is_one else network_flags
    flags = tuple(arguments.choice("network_flags", each, NETWORK_FLAGS) for each in listed)
    chosen = None if layout is None else requested_layout(layout)
    if chosen == "fs_b_yx_fsv32":
        flags += (FSV32_NETWORK,)
    if fn is ...:
        return functools.partial(optimize, rules=rules, layout=chosen, network_flags=flags)
    optimization = Optimization(fn, rules, flags, chosen)
    return as_function(optimization, optimization)


def as_function(optimization: Optimization, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, under the name of the optimized function, and with the settings that `explain` looks for."""

    # The attributes of a module object are its weights, which have no place on a function.
    @functools.wraps(optimization.fn, updated=())
    def optimized(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # With the function's identity, since decorators around it copy its attributes.
    vars(optimized)["_optimization"] = (weakref.ref(optimized), optimization)
    return optimized


def optimization_of(fn: Callable[..., Any]) -> Optimization | None:
    """What `optimize` was given, if `fn` is its result, or that under `jax.jit`."""
    if isinstance(fn, jax.stages.Wrapped) and hasattr(fn, "__wrapped__"):
        return optimization_of(fn.__wrapped__)
    if inspect.ismethod(fn) and (unbound := optimization_of(fn.__func__)):
        return replace(unbound, fn=functools.partial(unbound.fn, fn.__self__))
    owner, optimization = getattr(fn, "_optimization", (None, None))
    return optimization if owner and owner() is fn else None
