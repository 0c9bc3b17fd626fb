"""Resizes in every convention, forward and transposed, with post-ops, against the definition."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
import layouts
from fusion_rules import optimize
from fusion_rules.graph.equations import name_of, nested_equations
from fusion_rules.graph.primitives import RESIZES
from jaxops import conventions
from jaxops.codegen.targets import host_target
from jaxops.core.casting import is_float
from jaxops.resizing.kernels.cpu.kernel import write_kernel
from jaxops.resizing.kernels.cpu.plan import candidate_plans, smaller_tiles
from jaxops.resizing.kernels.cuda.launches import launches
from jaxops.resizing.kernels.cuda.moves import is_usable, moves
from jaxops.resizing.kernels.cuda.planner import first_plans
from jaxops.resizing.kernels.problem import Problem
from jaxops.resizing.primitive import apply_resampling
from jaxops.runtime.op import op_of
from tests.differential.chains import ExactChain
from tests.jaxops.resizing import oracle
from tests.jaxops.resizing.kernels.cuda.emulator import HOPPER, TURING, emulate
from tests.jaxops.resizing.kernels.problems import post_ops_of
from tests.jaxops.runtime.guarded import run_guarded
from tests.layouts.oracle import FLAT

DTYPES = (
    *["float32"] * 6,
    *["uint8"] * 4,
    *"float16 bfloat16 float64 int8 int16 uint16 int32 uint32 int64 bool".split(),  # noqa: SIM905
)
# None of these widens a difference, so the resize's tolerance holds after any chain of them.
STEPS = (
    jnp.add,
    jnp.subtract,
    jnp.maximum,
    jnp.minimum,
    lambda y, other: y * jnp.clip(other, -1, 1),
    lambda y, other: jnp.where(other > 0, y, -y),
    lambda y, other: jnp.tanh(y) + other,
    lambda y, other: abs(y),
)


def _lengths(draw, rank, axes, elements):
    """A shape, and new lengths for its `axes`. Neither they nor any mixture has too many elements."""
    larger = list(draw.shape(rank, elements))
    if rank - 1 not in axes and draw.chance():
        larger[-1] = min(larger[-1], draw.one_of(1, 2, 3, 3, 4))
    shape, size = list(larger), []
    for axis in axes:
        most = larger[axis]
        simple = max(most * draw.one_of(1, 1, 2, 3) // 4, 1)
        other = draw.one_of(draw.length(most), draw.integer(1, most), simple, max(most - 1, 1))
        shape[axis], new = draw.one_of((most, other), (other, most))
        size.append(new)
    return tuple(shape), tuple(size)


def _any_axes(draw, elements):
    rank = draw.one_of(1, 2, 3, 3, 4, 4, 4, 5, 6, 8)
    axes = tuple(draw.rng.permutation(rank)[: draw.one_of(1, 2, 2, 2, 3, 5)].tolist())
    return *_lengths(draw, rank, axes, elements), axes


def _images(draw, elements):
    shape, size = _lengths(draw, 2, (0, 1), elements // 8)
    return (*draw.one_of((), (), (2,), (3,)), *shape, draw.one_of(1, 2, 3, 3, 4)), size


def _native(draw, elements):
    shape, size, axes = _any_axes(draw, elements)
    options = {"antialias": draw.chance(), "align_corners": draw.chance(0.3)}
    options["dtype"] = draw.one_of(None, None, None, "float32", "uint8", "bfloat16", "int16", "int32")
    mode = draw.one_of(*oracle.MODES)
    return shape, functools.partial(jaxops.resize, size=size, axes=axes, mode=mode, **options)


def _blocked(draw, elements):
    shape, size = _lengths(draw, 4, (2, 3), elements // 16)

    def resize(x, layout, mode):
        return layouts.unpack(jaxops.resize(layouts.pack(x, layout, "bfyx"), size, mode=mode))

    return shape, functools.partial(resize, layout=draw.one_of(*FLAT), mode=draw.one_of(*oracle.MODES))


def _jax_image(draw, elements):
    shape, size, axes = _any_axes(draw, elements)
    after = tuple(dict(zip(axes, size, strict=True)).get(*each) for each in enumerate(shape))
    method = draw.one_of(*oracle.MODES, "cubic-pytorch")
    return shape, functools.partial(
        conventions.jax_resize, shape=after, method=method, antialias=draw.chance()
    )


def _onnx(draw, elements):
    shape, size, axes = _any_axes(draw, elements)
    mode = draw.one_of("nearest", "linear", "cubic")
    transform = draw.one_of(
        "half_pixel_symmetric", "align_corners", "asymmetric", *["tf_crop_and_resize"] * 2
    )
    return shape, functools.partial(
        conventions.onnx_resize,
        roi=draw.rng.uniform(-0.3, 1.3, 2 * len(axes)).tolist() if "crop" in transform else None,
        sizes=size,
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=transform,
        antialias=mode != "nearest" and draw.chance(),
        exclude_outside=draw.chance(),
    )


def _openvino(draw, elements):
    shape, size, axes = _any_axes(draw, elements // 4)
    padded = draw.rng.integers(len(shape), size=draw.integer(0, 2))
    begins, ends = ([draw.integer(0, 5) * (axis in padded) for axis in range(len(shape))] for _ in range(2))
    pillows = ["bilinear_pillow", "bicubic_pillow"] * (len(axes) == 2)
    return shape, functools.partial(
        jaxops.interpolate,
        mode=draw.one_of("nearest", "linear", "linear_onnx", "cubic", *pillows),
        sizes=size,
        axes=axes,
        coordinate_transformation_mode=draw.one_of("half_pixel", "asymmetric", "align_corners"),
        antialias=draw.chance(),
        pads_begin=begins,
        pads_end=ends,
    )


def _pillow(draw, elements):
    shape, size = _images(draw, elements)
    corners = draw.rng.random((2, 2)) * draw.one_of(1, 1, 0.05)  # a small box lies in a corner
    box = np.sort(draw.one_of(corners, 1 - corners), axis=0) * shape[-2:-4:-1]
    options = {"resample": draw.integer(0, 7), "box": draw.one_of(None, *[box.ravel().tolist()] * 2)}
    return shape, functools.partial(conventions.pillow_resize, size=size[::-1], **options)


def _opencv(draw, elements):
    shape, size = _images(draw, elements)
    return shape, functools.partial(
        conventions.opencv_resize, dsize=size[::-1], interpolation=draw.integer(0, 6)
    )


def _tensorflow(draw, elements):
    shape, size = _images(draw, elements)
    if draw.chance():
        options = {"method": draw.integer(0, 3), "align_corners": draw.chance()}
        return shape, functools.partial(conventions.tf_v1_resize, size=size, **options)
    method = draw.one_of("bilinear", "nearest", "bicubic", "area", "lanczos5", "gaussian", "mitchellcubic")
    return shape, functools.partial(conventions.tf_resize, size=size, method=method, antialias=draw.chance())


def _torch(draw, elements):
    rank = draw.one_of(3, 4, 4, 4, 5)
    shape, size = _lengths(draw, rank, range(2, rank), elements)
    filters = {3: ["linear"], 4: ["bilinear", "bicubic"] * 2, 5: ["trilinear"]}[rank]
    mode = draw.one_of("nearest", "nearest-exact", "area", *filters)
    options = (
        {"align_corners": draw.chance(), "antialias": rank == 4 and draw.chance()} if mode in filters else {}
    )
    return shape, functools.partial(conventions.torch_interpolate, size=size, mode=mode, **options)


CALLS = (*[_native] * 3, _blocked, _jax_image, _onnx, _openvino, *[_pillow] * 2, _opencv, _tensorflow, _torch)


def _any_call(draw, elements):
    """An input's type and a function of it."""
    shape, resize = draw.one_of(*CALLS)(draw, elements)
    dtype = draw.one_of(*DTYPES)
    try:
        jax.eval_shape(resize, x := jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))
    except TypeError:
        if dtype not in ("bool", "int64"):  # the two that filters refuse
            raise
        x = jax.ShapeDtypeStruct(shape, np.dtype("uint8"))
    draw.note(input=x, call=resize)
    return x, resize


def _resamplings(function, x):
    equations = nested_equations(jax.make_jaxpr(function)(x).jaxpr)
    resizes = [eqn for eqn in equations if name_of(eqn) in RESIZES]
    return [(eqn.invars[0].aval, op_of(eqn).anchor.resampling) for eqn in resizes]


def _post_ops(draw, shape):
    """A function of the resized data and some operands, and those operands."""
    steps = [draw.one_of(*STEPS) for _ in range(draw.one_of(0, 0, 1, 2, 5))]
    dtypes = [draw.one_of("float32", "float32", "int8", "bfloat16", "bool") for _ in steps]
    operands = [draw.array(draw.broadcast(shape), dtype, holes=0.1) for dtype in dtypes]
    draw.note(operands=[(each.shape, each.dtype.name) for each in operands])

    def chain(y, *operands):
        for step, operand in zip(steps, operands, strict=True):
            y = step(y.astype(np.float32), operand.astype(np.float32))
        return y

    return chain, operands


def _largest(x):
    x = np.asarray(x, np.float64)
    return np.max(abs(x), where=np.isfinite(x), initial=1)


def _tolerance(resamplings, x, resized):
    """Sums may be regrouped, and so each rounding after them may go the other way."""
    tolerance = 0
    for each in resamplings:
        if each.accumulator is not None and is_float(each.accumulator):
            scale = max(_largest(x), _largest(resized))
            tolerance += 40 * np.finfo(each.accumulator).eps * scale + 2 * each.is_ordered
            tolerance += float(jnp.finfo(each.dtype).eps) * _largest(resized) if is_float(each.dtype) else 1
    return tolerance


def _assert_within(actual, expected, tolerance, has_post_ops):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if has_post_ops:
        tolerance += 2e-6 * max(_largest(expected), 128)
    if tolerance or is_float(actual.dtype):
        np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol=0, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


@jax.enable_x64(True)
def as_users_call_it(draw):
    """Through jit and the pass, at sizes that take several threads and many tiles."""
    x, resize = _any_call(draw, draw.one_of(3000, 100_000, 2_000_000, 6_000_000))
    resamplings, result = [each for _, each in _resamplings(resize, x)], jax.eval_shape(resize, x)
    if is_float(x.dtype) and is_float(result.dtype) and draw.chance(0.4):
        draw.note(transposed=True)
        resamplings = [each.transpose(x.dtype) for each in resamplings]
        x, result, resize = result, x, functools.partial(_pulled_back, resize, x)
    x, (chain, operands) = draw.array(x.shape, x.dtype), _post_ops(draw, result.shape)
    with jaxops.backend("xla"):
        resized = jax.jit(resize)(x)
    actual = jax.jit(optimize(lambda x, *operands: chain(resize(x), *operands)))(x, *operands)
    _assert_within(actual, jax.jit(chain)(resized, *operands), _tolerance(resamplings, x, resized), operands)


def _pulled_back(function, x, cotangent):
    return jax.vjp(function, jnp.zeros(x.shape, x.dtype))[1](cotangent)[0]


def _check_problems(draw, elements, run):
    """`run(problem, x, operands)` gives the result of one kernel."""
    while not (found := [each for each in _resamplings(*_any_call(draw, elements)[::-1]) if each[1].passes]):
        draw.notes.clear()
    aval, resampling = found[0]
    shape, dtype = aval.shape, aval.dtype
    if is_float(dtype) and is_float(resampling.dtype) and draw.chance(0.4):
        shape, dtype = resampling.output_shape(shape), resampling.dtype
        resampling = resampling.transpose(aval.dtype)
    draw.note(resampling=resampling)
    x = draw.array(shape, dtype)
    with jaxops.backend("xla"):
        resized = apply_resampling(x, resampling)

    def result(post_ops, operands):
        y = x
        for problem in Problem.chain(shape, dtype, resampling, post_ops, [each.shape for each in operands]):
            y = run(problem, y, operands)
        return y

    tolerance = _tolerance([resampling], x, resized)
    if not tolerance and draw.chance(0.7):
        exact = ExactChain(draw, resized.shape, resized.dtype)
        exact.check(result(exact.post_ops, exact.operands), resized)
        return
    chain, operands = _post_ops(draw, resized.shape)
    post_ops = post_ops_of(chain, resampling.dtype, *(each.dtype for each in operands))
    _assert_within(result(post_ops, operands), jax.jit(chain)(resized, *operands), tolerance, operands)


@jax.enable_x64(True)
def any_cpu_pipeline(draw):
    """Between guard pages, with phases and tiles that the planner might choose on another machine."""

    def run(problem, x, operands):
        plan = draw.one_of(*candidate_plans(problem, host_target(), limit=None))
        if draw.chance(0.7):
            plan = replace(plan, tile=tuple(axis.output_length for axis in plan.grid.axes))
            for _ in range(draw.integer(0, 10)):
                plan = draw.one_of(*smaller_tiles(plan) or [plan])
        draw.note(phases=[(type(each).__name__, each.axes) for each in plan.phases], tile=plan.tile)
        inputs = x, *map(np.broadcast_to, operands, problem.operand_shapes)
        return run_guarded(write_kernel(plan), problem.output_shape, problem.post_ops.dtype, *inputs)

    _check_problems(draw, draw.one_of(300, 3000, 30_000, 500_000), run)


@jax.enable_x64(True)
def any_cuda_pipeline(draw):
    """Emulated, with the planner's own launches or with any settings."""

    def run(problem, x, operands):
        if draw.chance(0.4):
            plans = launches(problem, draw.one_of(TURING, HOPPER))
        else:
            plan = draw.one_of(*first_plans(problem))
            for _ in range(draw.integer(0, 40)):
                plan = moved if is_usable(moved := draw.one_of(*moves(plan)).apply(plan)) else plan
            plans = [plan]
        for plan in plans:
            draw.note(settings=plan.settings)
            x = emulate(plan, x, *map(np.broadcast_to, operands, plan.problem.operand_shapes))
        return x

    _check_problems(draw, draw.one_of(300, 3000, 30_000, 300_000), run)
