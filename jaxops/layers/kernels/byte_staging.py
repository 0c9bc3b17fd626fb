"""Stages 8-bit data as 32-bit words.

A word holds four channels of a pixel for a dense layer, one channel of four neighbouring pixels for a
depthwise one, and one number for a pool.
"""

from collections.abc import Sequence

from jaxops.codegen.conversions import saturating_cast
from jaxops.codegen.function import Index
from jaxops.codegen.values import I32, U8, Pointer, Value, minimum, multiply_add
from jaxops.layers.kernels.staging import Staging
from jaxops.layers.kernels.words import sample_dtype, sample_zero
from jaxops.layers.layer import WORD


class ByteStaging(Staging):
    dtype = I32

    def _padding(self, lanes: int) -> Value:
        layer, code = self._plan.layer, self.tensor.start.code
        if layer.kind != "convolution":
            return code.constant(layer.padding_value, I32, lanes)
        return code.constant(sample_zero(layer, self._plan.target) % 256, U8, WORD * lanes).view(I32)

    def _samples(self, values: Value) -> Value:
        is_flipped = sample_dtype(self._plan.layer, self._plan.target) != values.dtype
        return values.view(U8) ^ 0x80 if is_flipped else values.view(U8)

    def _load(self, index: Sequence[Index], channels: int) -> Value:
        layer, values = self._plan.layer, self._source.load(index, channels)
        if self._scale:
            steps = multiply_add(values, self._scale.load((*index[:2], 0, 0), channels), layer.zero_point)
            values = saturating_cast(steps, layer.input_dtype)
        return self._samples(values)

    def _copy_row(self, index: Sequence[Index], row: Pointer, pixels: Value, room: Value) -> None:
        plan, layer, block = self._plan, self._plan.layer, self._plan.staged_block
        image, channel, y, x = index
        if layer.is_lanewise and layer.kind == "convolution":
            return self._copy_windows(index, row, pixels, room)
        if not layer.is_lanewise and block == 1 and not layer.source.blocks and not self._scale:
            for is_long, size in ((pixels >= plan.lanes, plan.lanes), (pixels < plan.lanes, 1)):
                with row.code.when(is_long):
                    for start in row.code.blocks(0, pixels, size):
                        (row + start).store(self._interleaved((image, channel * WORD, y, x + start), size))
            return None
        for pixel in row.code.range(0, pixels):
            if layer.is_lanewise:
                words = self._source.load((image, channel, y, x + pixel), block).resized(I32)
            else:
                words = self._load((image, channel * WORD, y, x + pixel), block * WORD).view(I32)
            (row + pixel * block).store(words)
        return None

    def _interleaved(self, index: Sequence[Index], pixels: int) -> Value:
        """One word for each of several pixels in a plain layout. The last channel fills spare bytes."""
        layer, code = self._plan.layer, self.tensor.start.code
        channels = layer.shape[1]
        if layer.source != "bfyx":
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
            append(pixel, self._load((*index[:3], index[3] + pixel), lanes).resized(I32))
        with code.when(pixels < room):
            for pixel in code.range(pixels, minimum(pixels + WORD - 1, room)):
                append(pixel, padding & 0xFF)
