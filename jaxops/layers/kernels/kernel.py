"""Writes a layer's kernel. A task is one group of output channels in one box of one image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxops.codegen.function import Index
from jaxops.codegen.targets import Target
from jaxops.codegen.values import I32, Value, minimum
from jaxops.layers.definition import Inputs
from jaxops.layers.kernels.byte_staging import ByteStaging
from jaxops.layers.kernels.direct import dense_tile, lanewise_tile
from jaxops.layers.kernels.plan import Plan, best_plan
from jaxops.layers.kernels.results import Results
from jaxops.layers.kernels.staging import Staging, staged_bytes
from jaxops.layers.kernels.tensor import Tensor
from jaxops.layers.kernels.winograd import Winograd, winograd_bytes
from jaxops.layers.kernels.words import sample_zero
from jaxops.layers.layer import Layer, Shape, Slide
from jaxops.runtime.cpu.calls import Kernel, KernelWriter
from jaxops.runtime.cpu.schedule import Schedule
from layouts import Layout, jax_compat

_CYCLES_PER_BYTE = 0.04
# int8 layers are short and follow each other, so threads are awake, and less work is worth sharing.
_INTEGER_SHARING = 3


@jax_compat.cached(128)
def layer_kernel(layer: Layer, target: Target) -> Kernel:
    return write_kernel(best_plan(as_one_row(layer), target))


def as_one_row(layer: Layer) -> Layer:
    """A pointwise layer does not care where rows end, and one long row fills register tiles best."""
    joins_images = layer.source == layer.target == "byxf" and not layer.is_scaled
    for joined in ((0, 2, 3), (2, 3))[not joins_images :] if layer.slides == (Slide(), Slide()) else ():
        lengths = [[shape[axis] for axis in joined] for shape in (layer.shape, *layer.operand_shapes)]
        if all(each == lengths[0] or set(each) == {1} for each in lengths):
            break
    else:
        return layer

    def flat(shape: Shape) -> Shape:
        return 1 if 0 in joined else shape[0], shape[1], 1, math.prod(shape[axis] for axis in joined)

    return replace(layer, shape=flat(layer.shape), operand_shapes=tuple(map(flat, layer.operand_shapes)))


def write_kernel(plan: Plan) -> Kernel:
    layer = plan.layer
    result_bytes = math.prod(layer.target.physical_shape(layer.output_shape)) * layer.post_ops.dtype.itemsize
    traffic = result_bytes + layer.input_dtype.itemsize * (
        math.prod(layer.shape) + layer.features * layer.terms
    )
    cycles, scratch_bytes = (
        plan.cycles + traffic * _CYCLES_PER_BYTE,
        staged_bytes(plan) + winograd_bytes(plan),
    )
    cycles *= _INTEGER_SHARING if layer.is_integer else 1
    writer = KernelWriter(plan.target, Schedule.of(plan.tasks, cycles, scratch_bytes, result_bytes))
    tasks = _Tasks(plan, writer)
    for task in writer.code.range(writer.first_task, writer.stop_task):
        tasks.emit(task)
    return writer.finish()


class _Tasks:
    def __init__(self, plan: Plan, writer: KernelWriter) -> None:
        self._plan, self._writer, layer = plan, writer, plan.layer
        weights = [I32 if layer.is_integer else layer.input_dtype] * layer.weights_count
        scales = [layer.stored_dtype] * layer.is_scaled
        dtypes = [layer.stored_dtype, *weights, *scales, *layer.post_ops.input_dtypes[1:]]
        inputs = Inputs.of(layer, [writer.input(number, dtype) for number, dtype in enumerate(dtypes)])
        self._weights = inputs.weights[0] if inputs.weights else None
        self._weight_totals = inputs.weights[1] if inputs.weights and layer.is_integer else None
        self._source = Tensor.of(inputs.data, layer.shape, layer.source)
        self._results = Results(plan, writer.result(layer.post_ops.dtype), inputs.operands)
        scale = Tensor.of(inputs.scale, (*layer.shape[:2], 1, 1), Layout("byxf")) if layer.is_scaled else None
        staging = ByteStaging if layer.is_integer else Staging
        self._staging = staging(plan, self._source, scale, writer.scratch) if plan.is_staged else None
        self._staged_box = writer.code.variable(writer.code.constant(-1))
        self._winograd = None
        if layer.winograd and self._staging:
            memory = writer.scratch + staged_bytes(plan)
            self._winograd = Winograd(plan, writer.constants, self._staging.tensor, inputs.weights, memory)

    def emit(self, task: Value) -> None:
        plan, layer, code = self._plan, self._plan.layer, self._writer.code
        box, group = self._box_and_group(task)
        channel = minimum(group * plan.vectors, plan.vector_count - plan.vectors) * plan.lanes
        image = box // math.prod(plan.boxes)
        start = box // plan.boxes[1] % plan.boxes[0] * plan.box[0], box % plan.boxes[1] * plan.box[1]
        # The last register tile of an axis moves back to end at the edge, so its box must too.
        ends = zip(start, layer.output_shape[2:], plan.box, strict=True)
        origin = start if layer.winograd else [minimum(at, length - size) for at, length, size in ends]

        if self._staging:
            corner = [
                at * slide.stride - slide.before for at, slide in zip(origin, layer.slides, strict=True)
            ]
            if layer.is_lanewise:
                self._staging.stage(image, corner, (channel, channel + 1))
            else:
                with code.when(self._staged_box.value.differs(box)):
                    self._staged_box.value = box
                    self._staging.stage(image, corner, (0, layer.depth))
                    if self._winograd:
                        self._winograd.transform_inputs()
        if self._winograd:
            self._winograd.finish_channels(self._results, (image, channel, *start))
        else:
            self._sum_box(box, (image, channel, *start), origin)

    def _box_and_group(self, task: Value) -> tuple[Value, Value]:
        plan, groups = self._plan, self._plan.channel_groups
        if plan.groups_outermost:
            return task % (plan.tasks // groups), task // (plan.tasks // groups)
        return task // groups, task % groups

    def _sum_box(self, box: Value, corner: Sequence[Index], origin: Sequence[Index]) -> None:
        plan, layer, code = self._plan, self._plan.layer, self._writer.code
        image, channel, *start = corner

        def tiles(axis: int) -> Iterator[Value]:
            length, step = layer.output_shape[2 + axis], plan.pixels[axis]
            stop = minimum(start[axis] + plan.box[axis], length)
            return (minimum(at, length - step) for at in code.range(start[axis], stop, step))

        number = code.variable(code.constant(0))
        if plan.groups_outermost:
            number.value = box * (plan.tiles_per_weights * plan.channel_groups // plan.tasks)
        for top in tiles(0):
            for left in tiles(1):
                source, first_tap = self._first_tap(image, (top, left), origin)
                if layer.is_lanewise:
                    sums = lanewise_tile(plan, source, first_tap, self._weights, channel)
                else:
                    assert self._weights is not None
                    sums = dense_tile(
                        plan, self._writer.constants, source, first_tap, self._weights, channel, number.value
                    )
                    number.value += 1
                sums = self._without_zero_point(sums, channel)
                self._results.store_tile((image, channel, top, left), sums, (*plan.pixels, plan.vectors))

    def _without_zero_point(self, sums: list[Value], channel: Index) -> list[Value]:
        plan = self._plan
        if self._weight_totals is None or not (zero := sample_zero(plan.layer, plan.target)):
            return sums
        starts = (self._weight_totals + (channel + vector * plan.lanes) for vector in range(plan.vectors))
        excess = [start.load(plan.lanes) * zero for start in starts]
        return [total - excess[number % plan.vectors] for number, total in enumerate(sums)]

    def _first_tap(
        self, image: Index, output: Sequence[Index], origin: Sequence[Index]
    ) -> tuple[Tensor, list[Index]]:
        """The tensor that sums read, and the image, row and column in it of the first tap of `output`."""
        axes = list(zip(output, origin, self._plan.layer.slides, strict=True))
        if self._staging:
            return self._staging.tensor, [0, *((at - first) * slide.stride for at, first, slide in axes)]
        source = self._source.as_words() if self._plan.layer.is_integer else self._source
        return source, [image, *(at * slide.stride - slide.before for at, _, slide in axes)]
