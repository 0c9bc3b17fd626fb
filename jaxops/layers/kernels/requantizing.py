"""Post-ops that end by quantizing to 8 bits, in the fewest instructions. Shallow layers do little else."""

from collections.abc import Sequence
from dataclasses import replace

from jax.lax import RoundingMethod

from jaxops.codegen.conversions import clamp_to
from jaxops.codegen.post_op_emitter import emit_post_ops
from jaxops.codegen.values import F32, I8, I32, U8, Value, intrinsic, multiply_add
from jaxops.core.post_ops import Argument, PostOps, Step


def emit_requantizing(post_ops: PostOps, inputs: Sequence[Value]) -> Value:
    """As `emit_post_ops`, except that the last product and sum round once."""

    def step_of(argument: Argument, name: str) -> Step | None:
        is_step = isinstance(argument, int) and argument >= len(inputs)
        step = post_ops.steps[argument - len(inputs)] if is_step else None  # type: ignore[operator]
        return step if step and step.primitive.name == name else None

    def emit(argument: Argument) -> Value:
        count = max(argument + 1 - len(inputs), 0) if isinstance(argument, int) else 0
        return emit_post_ops(replace(post_ops, steps=post_ops.steps[:count], result=argument), inputs)

    cast = step_of(post_ops.result, "convert_element_type")
    rounding = step_of(cast.arguments[0], "round") if cast and cast.dtype in (U8, I8) else None
    method = dict(rounding.params)["rounding_method"] if rounding else None
    if not rounding or rounding.dtype != F32 or method != RoundingMethod.TO_NEAREST_EVEN:
        return emit_post_ops(post_ops, inputs)
    total = step_of(rounding.arguments[0], "add")
    if total and (product := step_of(total.arguments[0], "mul")):
        steps = multiply_add(*map(emit, (*product.arguments, total.arguments[1])))
    else:
        steps = emit(rounding.arguments[0])
    # NaN becomes 0. With the clamp first, rounding and converting are one instruction.
    return intrinsic("rint", clamp_to(steps, post_ops.dtype)).cast("fptosi", I32).resized(post_ops.dtype)
