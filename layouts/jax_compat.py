"""The one module that touches JAX's unstable namespaces or knows how its releases differ."""

# Other modules take these names from here.
# ruff: noqa: F401

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr, max_dim, min_dim
from jax.extend import source_info_util
from jax.extend.backend import backends, register_backend_cache
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxpr_as_fun,
    jaxprs_in_params,
    primitives,
)
from jax.extend.core import unsafe_am_i_under_a_jit_DO_NOT_USE as _is_staging
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable[..., Any])
LoweringContext = mlir.LoweringRuleContext
SourceInfo = source_info_util.SourceInfo
Zero = ad.Zero
instantiate_zeros = ad.instantiate_zeros
is_undefined_primal = ad.is_undefined_primal
register_lowering = mlir.register_lowering


def define_primitive(
    name: str,
    *,
    abstract_eval: Callable[..., Any],
    impl: Callable[..., Any],
    lowering: Callable[..., Any] | None = None,
    batch: Callable[..., Any],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
) -> Primitive:
    """A primitive with one result. Each rule has the signature that JAX's registry for it expects."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(abstract_eval)
    # JAX would otherwise try to expand an equation that has a hijax op in a jaxpr among its parameters.
    primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]

    @primitive.def_impl
    def run_eagerly(*args: Any, **params: Any) -> Any:
        # `impl` jits a call of this primitive, which would come straight back here under disable_jit.
        # So would it after a NaN, which JAX's debugging looks for by running the call again without jit.
        check_nans, check_infs = jax.debug_nans.value, jax.debug_infs.value
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            result = impl(*args, **params)
        if (check_nans and jax.numpy.isnan(result).any()) or (check_infs and jax.numpy.isinf(result).any()):
            raise FloatingPointError(f"invalid value encountered in {name}")
        return result

    if lowering:
        mlir.register_lowering(primitive, lowering)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    return primitive


def lower_function(ctx: LoweringContext, function: Callable[..., jax.Array], *args: Any) -> Any:
    """Lowers an equation as a call of plain JAX `function`."""
    return mlir.lower_fun(function, multiple_results=False)(ctx, *args)


def is_in_memory(value: ir.Value) -> bool:
    """Whether XLA would read an operand from memory, as opposed to computing it on the way."""
    while isinstance(value.owner, ir.Operation | ir.OpView):
        name = value.owner.operation.name.removeprefix("stablehlo.")
        if name != "reshape":
            return name in ("custom_call", "convolution", "dot_general", "while", "constant")
        value = value.owner.operands[0]
    return True


def lines_of(traceback: Any) -> Iterator[tuple[str, Callable[[], int]]]:
    """Each frame's file, innermost first, and a function for its line, which is slow to find."""
    for code, instruction in zip(*(traceback.raw_frames() if traceback else ()), strict=True):
        yield code.co_filename, functools.partial(traceback.code_addr2line, code, instruction)


def type_key(aval: Any) -> tuple[Any, ...]:
    """What two arrays must share for one to take the other's place."""
    return aval.shape, aval.dtype, tuple(aval.sharding.spec), aval.manual_axis_type, aval.memory_space


def must_bind(x: Any) -> bool:
    """Whether an op must bind its primitive, and not call its jit. After a NaN, JAX would re-enter that."""
    return isinstance(x, Tracer) or jax.debug_nans.value or jax.debug_infs.value


def is_mapped(x: Any) -> bool:
    """Whether `vmap` is the innermost transformation of this array."""
    return type(x).__name__ == "BatchTracer"


def keeper(ctx: LoweringContext) -> Callable[[object], None]:
    """A function that keeps its argument alive for as long as the program that is being lowered."""
    return ctx.module_context.add_keepalive


def cached(size: int) -> Callable[[Function], Function]:
    """`functools.lru_cache` for what is built per shape. `jax.clear_caches` empties it with JAX's own."""

    def decorate(function: Function) -> Function:
        remembering: Any = functools.lru_cache(size)(function)
        register_backend_cache(remembering, function.__qualname__)
        return remembering

    return decorate


def batch_to_front(x: jax.Array, batch_axis: int | None) -> jax.Array:
    """Moves a vmapped axis to the front. An unbatched operand gets an axis of length 1 there."""
    return x[None] if batch_axis is None else jax.numpy.moveaxis(x, batch_axis, 0)


def aligned(operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Operands of a vmapped op that broadcast as in NumPy, with the new axis first where they have it."""
    pairs = list(zip(operands, axes, strict=True))
    rank = max(jax.numpy.ndim(x) + (axis is None) for x, axis in pairs)
    return [
        x if axis is None else jax.numpy.expand_dims(batch_to_front(x, axis), range(1, 1 + rank - x.ndim))
        for x, axis in pairs
    ]


def is_exporting(ctx: LoweringContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def is_offloaded(ctx: LoweringContext, platform: str) -> bool:
    """Whether the program as a whole is compiled for another platform than this equation."""
    return platform not in ctx.module_context.platforms


def is_partitioned(ctx: LoweringContext) -> bool:
    """Whether XLA may split this equation over devices, as opposed to running it whole on each."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1


def argument_shardings(ctx: LoweringContext) -> Iterator[tuple[list[int], NamedSharding]]:
    """The shapes and shardings of the whole program's arguments, where they name a mesh, made automatic."""
    symbols: Any = ctx.module_context.symbol_table
    main = symbols["main"]
    for argument, attributes in zip(main.arguments, main.attributes.get("arg_attrs", ()), strict=False):
        if "sdy.sharding" in attributes:
            sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
            mesh: Any = sharding.mesh_or_ref
            mesh = symbols[mesh.value].mesh if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh
            sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
            splits = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
            spec = [tuple(sdy.AxisRefAttr(axis).name for axis in each.axes) for each in splits]
            abstract = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
            yield argument.type.shape, NamedSharding(abstract, PartitionSpec(*spec))


def with_weak_type(x: jax.Array, weak_type: bool) -> jax.Array:
    if jax.typeof(x).weak_type == weak_type:
        return x
    return primitives.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak_type, sharding=None)


def varying_like(x: Any, like: Any) -> Any:
    """Inside shard_map, a primitive needs operands that vary over the same mesh axes."""
    missing = jax.typeof(like).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def is_staging() -> bool:
    """Whether operations are being recorded, as under jit, even if their operands are concrete."""
    return bool(_is_staging())


def as_closed(jaxpr: Any) -> ClosedJaxpr:
    """An equation's body. Some primitives hold an open one, which newer releases do not tell apart."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def with_constants_as_inputs(program: ClosedJaxpr) -> Jaxpr:
    """The open jaxpr that takes `program.consts` before its other inputs."""
    return program.jaxpr.replace(constvars=[], invars=[*program.jaxpr.constvars, *program.jaxpr.invars])


def scan_const_count(params: dict[str, Any]) -> int:
    """How many leading operands of a scan are the same in every iteration."""
    return params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])


def call_params(eqn: JaxprEqn, body: ClosedJaxpr, count: int) -> dict[str, Any]:
    """What changes in a jit, scan or checkpoint that gets this body, with `count` more leading operands."""
    params = eqn.params
    if eqn.primitive.name == "remat2":
        flags = params["prevent_cse"]
        flags = (False,) * count + flags if isinstance(flags, tuple) else flags
        return {"jaxpr": with_constants_as_inputs(body), "prevent_cse": flags}
    if eqn.primitive.name == "jit":
        plain, keys = _params_of_call(jax.jit(abs), 1), ("in_shardings", "in_layouts", "donated_invars")
        return {"jaxpr": body} | {key: plain[key] * count + params[key] for key in keys}
    if "num_consts" in params:
        return {"jaxpr": body, "num_consts": params["num_consts"] + count}

    def scan(*consts: Any) -> Any:
        return jax.lax.scan(lambda *_: (None, sum(consts)), None, length=2)

    consts = _params_of_call(scan, scan_const_count(params) + count)["ft_in"].unpack()[0]
    return {"jaxpr": body, "ft_in": type(params["ft_in"])(consts, *params["ft_in"].unpack()[1:])}


def _params_of_call(function: Callable[..., Any], operands: int) -> dict[str, Any]:
    """Some values of parameters have no public name, so they come from a trace."""
    eqns = jax.make_jaxpr(function)(*[0.0] * operands).eqns
    return next(eqn.params for eqn in eqns if "jaxpr" in eqn.params)


def placement(eqn: Any) -> tuple[Any, Any]:
    """What `compute_on` and `set_xla_metadata` say of an equation. Newer releases make the first a call."""
    return getattr(eqn.ctx, "compute_type", None), eqn.ctx.xla_metadata or None


def settings_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Restores the mesh and the other settings that an equation was traced under."""
    return eqn.ctx.manager


def origin_of(body: ClosedJaxpr) -> tuple[str, str]:
    """The name of the function that a body was traced from, and its file."""
    return body.jaxpr.debug_info.func_name, body.jaxpr.debug_info.func_filename or ""


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether this is a jit that asks for no sharding, layout, placement or compiler option."""
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    options = (*eqn.params["in_layouts"], *eqn.params["out_layouts"], *eqn.params["compiler_options_kvs"])
    is_unsharded = all(type(each).__name__ == "UnspecifiedValue" for each in shardings)
    return is_unsharded and not any((*options, *placement(eqn)))


def allows_custom_derivative(program: ClosedJaxpr) -> bool:
    allowed = ("DebugEffect", "OrderedDebugEffect", "NamedAxisEffect")
    return all(type(effect).__name__ in allowed for effect in program.effects)


def params_of_values(eqn: JaxprEqn) -> dict[str, Any]:
    """Without those that matter only to grad and vmap, and that are new objects in every trace."""
    rules = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule", "policy", "hijax")
    with_rules = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "name", "remat2")
    has_rules = eqn.primitive.name in with_rules
    return {key: value for key, value in eqn.params.items() if not (has_rules and key in rules)}


def as_classic(eqn: JaxprEqn) -> JaxprEqn:
    """The equation as it reads without `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3`.

    Under those flags JAX records one primitive for them all, with a "hijax" object as its parameter. The
    result has the classic name and body, and keeps that object as `hijax`, so binding it loses no rule.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return eqn
    op = unbatched = eqn.params["_prim"]
    while type(unbatched).__name__ == "VmapOf":
        unbatched = unbatched.prim
    params: dict[str, Any]
    match type(unbatched).__name__:
        case "CustomJVPTraced":
            primitive, params = _CUSTOM_JVP, {"call_jaxpr": _primal_body(eqn, unbatched)}
        case "CustomVJPTraced":
            primitive = _CUSTOM_VJP if jax.__version_info__ >= (0, 12) else _REWRAPPED_VJP
            params = {"call_jaxpr": _primal_body(eqn, unbatched)}
        case "RematTraced":
            primitive, params = _CHECKPOINT, {"prevent_cse": True, **op.params}
        case "CheckpointName" | "CheckpointNameFwd":
            primitive, params = _CHECKPOINT_NAME, {"name": unbatched.name}
        case _:
            return eqn
    return eqn.replace(primitive=primitive, params={**params, "hijax": op})


def needs_rebinding(eqn: JaxprEqn) -> bool:
    """Whether this result of `as_classic` has derivatives that the equation it came from lacks."""
    return eqn.primitive is _REWRAPPED_VJP


def _primal_body(eqn: JaxprEqn, unbatched: Any) -> ClosedJaxpr:
    """What a hijax call with a custom derivative computes, as a function of the equation's operands."""
    op, body = eqn.params["_prim"], unbatched.traced.jaxpr
    if op is unbatched and len(body.in_avals) == len(eqn.invars):
        return body

    def expanded(*operands: Any) -> Any:
        return op.expand(*op.in_tree.unflatten(operands))

    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        manual_axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        program = jax.make_jaxpr(expanded, axis_env=manual_axes)(*op.in_avals_flat)
    named = program.jaxpr.debug_info._replace(func_src_info=body.jaxpr.debug_info.func_src_info)
    return ClosedJaxpr(program.jaxpr.replace(debug_info=named), program.consts)


class _StandIn(Primitive):
    """Has the name of a classic primitive, and applies a hijax op when it is bound. No trace records it."""

    def __init__(self, name: str, apply: Callable[..., Any], *, multiple_results: bool = True) -> None:
        super().__init__(name)
        self.bind, self.multiple_results = apply, multiple_results  # type: ignore[method-assign]


def _call_custom(*operands: Any, hijax: Any, call_jaxpr: ClosedJaxpr) -> list[Any]:
    return hijax.out_tree.flatten_up_to(hijax(*hijax.in_tree.unflatten(operands)))


def _call_in_classic_vjp(*operands: Any, hijax: Any, call_jaxpr: ClosedJaxpr) -> list[Any]:
    """Our rules reach `grad` through `jvp`, which early hijax lacks for all but the plainest custom_vjp."""
    call = functools.partial(_call_custom, hijax=hijax, call_jaxpr=call_jaxpr)

    def primal(*operands: Any) -> list[Any]:
        return eval_jaxpr(call_jaxpr.jaxpr, call_jaxpr.consts, *operands)

    primal.__name__ = primal.__qualname__ = call_jaxpr.jaxpr.debug_info.func_name
    classic: Any = object.__new__(jax.custom_vjp)  # The class itself would heed the flag.
    classic.__init__(primal)
    classic.defvjp(functools.partial(jax.vjp, call), lambda pull_back, cotangents: pull_back(cotangents))
    return classic(*operands)


def _call_checkpoint(*operands: Any, hijax: Any, jaxpr: Any, **settings: Any) -> list[Any]:
    known = {name: value for name, value in settings.items() if name in hijax.params}
    return type(hijax)(as_closed(jaxpr), **known)(*operands)


def _name_for_checkpoint(x: Any, *, hijax: Any, name: str) -> Any:
    return type(hijax)(name, jax.typeof(x))(x)


_CUSTOM_JVP = _StandIn("custom_jvp_call", _call_custom)
_CUSTOM_VJP = _StandIn("custom_vjp_call", _call_custom)
_REWRAPPED_VJP = _StandIn("custom_vjp_call", _call_in_classic_vjp)
_CHECKPOINT = _StandIn("remat2", _call_checkpoint)
_CHECKPOINT_NAME = _StandIn("name", _name_for_checkpoint, multiple_results=False)
