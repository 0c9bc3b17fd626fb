"""Stages 8-bit data as 32-bit words.

A word holds four channels of a pixel for a dense layer, one channel of four neighbouring pixels for a
depthwise one, and one number for a pool.
"""

from collections.abc import Sequence

from jaxops.codegen.function import Index
from jaxops.codegen.values import I32, U8, Pointer, Value, minimum
from jaxops.layers.geometry import WORD
from jaxops.layers.kernels.staging import Staging
from jaxops.layers.kernels.tensor import moved


class ByteStaging(Staging):
    dtype = I32

    def _padding(self, lanes: int) -> Value:
        layer, code = self._plan.layer, self.tensor.start.code
        if not layer.weights:
            return code.constant(layer.padding_value, I32, lanes)
        return code.constant(self._plan.sample_zero % 256, U8, WORD * lanes).view(I32)

    def _samples(self, values: Value) -> Value:
        is_flipped = self._plan.dot.samples != values.dtype
        return values.view(U8) ^ 0x80 if is_flipped else values.view(U8)

    def _copy_row(self, index: Sequence[Index], row: Pointer, pixels: Value, room: Value) -> None:
        plan, layer, block = self._plan, self._plan.layer, self._plan.staged_block
        if not layer.is_lanewise:
            index = index[0], index[1] * WORD, *index[2:]
        if layer.is_lanewise and layer.weights:
            self._copy_windows(index, row, pixels, room)
        elif layer.is_lanewise:
            for pixel in row.code.range(0, pixels):
                (row + pixel * block).store(self._load(moved(index, pixel), block).resized(I32))
        elif block == 1 and not layer.source.blocks and not self._loads:
            for is_long, size in ((pixels >= plan.lanes, plan.lanes), (pixels < plan.lanes, 1)):
                with row.code.when(is_long):
                    for start in row.code.blocks(0, pixels, size):
                        (row + start).store(self._interleaved(moved(index, start), size))
        else:
            for pixel in row.code.range(0, pixels):
                words = row + pixel * block
                words.store(self._samples(self._load(moved(index, pixel), block * WORD)).view(I32))

    def _interleaved(self, index: Sequence[Index], pixels: int) -> Value:
        """One word for each of several pixels in a plain layout. The last channel fills spare bytes."""
        layer, code = self._plan.layer, self.tensor.start.code
        channels = layer.shape[1]
        if not self._plan.has_planes:
            picks = [pixel * channels + min(n, channels - 1) for pixel in range(pixels) for n in range(WORD)]
            return self._samples(self._source.at(index).load(pixels * channels).shuffle(picks)).view(I32)
        words = code.constant(0, I32, pixels)
        for byte in range(WORD):
            plane = self._source.at((index[0], minimum(index[1] + byte, channels - 1), *index[2:]))
            words |= self._samples(plane.load(pixels)).resized(I32) << 8 * byte
        return words

    def _copy_windows(self, index: Sequence[Index], row: Pointer, pixels: Value, room: Value) -> None:
        """Byte `n` of a word comes from `n` pixels to its left."""
        code, lanes = row.code, self._plan.lanes
        padding = self._padding(lanes)
        # Joining pairs, rather than shifting the last word along, leaves no chain from pixel to pixel.
        last, pair, earlier_pair = (code.variable(padding & mask) for mask in (0xFF, 0xFFFF, 0xFFFF))

        def append(pixel: Value, sample: Value) -> None:
            newest = last.value << 8 | sample
            (row + pixel * lanes).store(earlier_pair.value << 16 | newest)
            earlier_pair.value, pair.value, last.value = pair.value, newest, sample

        for pixel in code.range(0, pixels):
            append(pixel, self._samples(self._load(moved(index, pixel), lanes)).resized(I32))
        with code.when(pixels < room):
            for pixel in code.range(pixels, minimum(pixels + WORD - 1, room)):
                append(pixel, padding & 0xFF)
