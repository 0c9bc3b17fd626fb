"""Writes a layer's kernel. A task is one group of output channels in one box of one image."""

import math
from collections.abc import Sequence

from jaxops.codegen.function import Index
from jaxops.codegen.targets import Target
from jaxops.codegen.values import I32, Value, minimum
from jaxops.layers.kernels.byte_staging import ByteStaging
from jaxops.layers.kernels.direct import dense_tile, lanewise_tile
from jaxops.layers.kernels.plan import Plan, best_plan
from jaxops.layers.kernels.problem import Problem
from jaxops.layers.kernels.results import Results
from jaxops.layers.kernels.staging import Staging, staged_bytes
from jaxops.layers.kernels.tensor import Steps, Tensor, unraveled
from jaxops.layers.kernels.winograd import Winograd, winograd_bytes
from jaxops.runtime.cpu.calls import Kernel, KernelWriter
from jaxops.runtime.cpu.schedule import Schedule
from layouts import jax_compat

_CYCLES_PER_BYTE = 0.04
# int8 layers are short and follow each other, so threads are awake, and less work is worth sharing.
_INTEGER_SHARING = 3


@jax_compat.cached(128)
def layer_kernel(problem: Problem, target: Target) -> Kernel:
    return write_kernel(best_plan(problem.as_one_row(), target))


def write_kernel(plan: Plan) -> Kernel:
    layer, result_dtype = plan.layer, plan.problem.post_ops.dtype
    result_bytes = math.prod(layer.target.physical_shape(layer.output_shape)) * result_dtype.itemsize
    read_bytes = layer.dtype.itemsize * (math.prod(layer.shape) + layer.features * layer.terms)
    cycles = plan.cycles + (result_bytes + read_bytes) * _CYCLES_PER_BYTE
    if layer.is_integer:
        cycles *= _INTEGER_SHARING
    scratch_bytes = staged_bytes(plan) + winograd_bytes(plan)
    writer = KernelWriter(plan.target, Schedule.of(plan.tasks, cycles, scratch_bytes, result_bytes))
    tasks = _Tasks(plan, writer)
    for task in writer.code.range(writer.first_task, writer.stop_task):
        tasks.emit(task)
    return writer.finish()


class _Tasks:
    def __init__(self, plan: Plan, writer: KernelWriter) -> None:
        self._plan, self._writer, layer, problem = plan, writer, plan.layer, plan.problem
        stored_dtype, *load_dtypes = problem.loads.input_dtypes if problem.loads else [layer.dtype]
        weight_dtypes = [I32 if layer.is_integer else layer.dtype for _ in layer.weight_arrays]
        dtypes = [stored_dtype], weight_dtypes, load_dtypes, problem.post_ops.input_dtypes[1:]
        (data,), self._weights, load_operands, operands = writer.inputs(*dtypes)
        self._source = Tensor.of(data, layer.shape, layer.source)
        self._results = Results(plan, writer.result(problem.post_ops.dtype), operands)
        self._staged_box = writer.code.variable(writer.code.constant(-1))
        self._staging, self._winograd = None, None
        if plan.is_staged:
            loads = None
            if problem.loads:
                loads = Steps(problem.loads, load_operands, problem.load_shapes, layer.source)
            staging = ByteStaging if layer.is_integer else Staging
            self._staging = staging(plan, self._source, loads, writer.scratch)
            if plan.winograd:
                memory = writer.scratch + staged_bytes(plan)
                self._winograd = Winograd(plan, writer.constants, self._staging.tensor, self._weights, memory)

    def emit(self, task: Value) -> None:
        plan, layer = self._plan, self._plan.layer
        box, group = self._box_and_group(task)
        channel = minimum(group * plan.vectors, plan.vector_count - plan.vectors) * plan.lanes
        image, *numbers = unraveled(box, (layer.shape[0], *plan.boxes))
        start = [number * size for number, size in zip(numbers, plan.box, strict=True)]
        if self._winograd:
            self._stage(box, image, channel, start)
            self._winograd.finish_channels(self._results, (image, channel, *start))
            return
        # The last register tile of an axis moves back to end at the edge, so its box must too.
        ends = zip(start, layer.output_shape[2:], plan.box, strict=True)
        origin = [minimum(at, length - size) for at, length, size in ends]
        self._stage(box, image, channel, origin)
        self._sum_box(box, (image, channel, *start), origin)

    def _box_and_group(self, task: Value) -> tuple[Value, Value]:
        plan, groups = self._plan, self._plan.channel_groups
        if plan.groups_outermost:
            return task % (plan.tasks // groups), task // (plan.tasks // groups)
        return task // groups, task % groups

    def _stage(self, box: Value, image: Index, channel: Value, origin: Sequence[Index]) -> None:
        layer = self._plan.layer
        if not self._staging:
            return
        corner = self._first_taps(origin)
        if layer.is_lanewise:
            return self._staging.stage(image, corner, (channel, channel + 1))
        with box.code.when(self._staged_box.value.differs(box)):
            self._staged_box.value = box
            self._staging.stage(image, corner, (0, layer.depth))
            if self._winograd:
                self._winograd.transform_inputs()

    def _sum_box(self, box: Value, corner: Sequence[Index], origin: Sequence[Index]) -> None:
        plan, layer, code = self._plan, self._plan.layer, self._writer.code
        image, channel, *start = corner
        axes = list(zip(start, plan.box, plan.pixels, layer.output_shape[2:], strict=True))
        number = code.variable(code.constant(0))  # of the tiles that have used these weights
        if plan.groups_outermost:
            number.value = box * (plan.tiles_per_weights * plan.channel_groups // plan.tasks)
        for place in code.nested([(at, minimum(at + size, length), step) for at, size, step, length in axes]):
            place = [minimum(at, length - step) for at, (_, _, step, length) in zip(place, axes, strict=True)]
            source, first_tap = self._source_of(image, place, origin)
            if layer.is_lanewise:
                sums = lanewise_tile(plan, source, first_tap, self._weights, channel)
            else:
                constants = self._writer.constants
                sums = dense_tile(plan, constants, source, first_tap, self._weights[0], channel, number.value)
                number.value += 1
            sums = self._without_zero_point(sums, channel)
            self._results.store_tile((image, channel, *place), sums, (*plan.pixels[-2:], plan.vectors))

    def _without_zero_point(self, sums: list[Value], channel: Index) -> list[Value]:
        plan = self._plan
        if not (plan.layer.is_integer and self._weights and plan.sample_zero):
            return sums
        totals = (self._weights[1] + (channel + vector * plan.lanes) for vector in range(plan.vectors))
        excess = [each.load(plan.lanes) * plan.sample_zero for each in totals]
        return [total - excess[number % plan.vectors] for number, total in enumerate(sums)]

    def _source_of(
        self, image: Index, place: Sequence[Index], origin: Sequence[Index]
    ) -> tuple[Tensor, list[Index]]:
        """The tensor that sums read, and the image and position in it of the first tap of this output."""
        layer = self._plan.layer
        if self._staging:
            axes = zip(place, origin, layer.slides, strict=True)
            return self._staging.tensor, [0, *((at - first) * slide.stride for at, first, slide in axes)]
        source = self._source.as_words() if layer.is_integer else self._source
        return source, [image, *self._first_taps(place)]

    def _first_taps(self, place: Sequence[Index]) -> list[Index]:
        axes = zip(place, self._plan.layer.slides, strict=True)
        return [at * slide.stride - slide.before for at, slide in axes]
