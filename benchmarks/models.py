"""Image networks, each written once against a few ops so that JAX and OpenVINO build the same graph.

ResNet-18 and MobileNetV2 take timm's trained weights, and follow the names in those files.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

TRAINED = {"resnet18": "timm/resnet18.a1_in1k", "mobilenetv2": "timm/mobilenetv2_100.ra_in1k"}
EPSILON = 1e-5


def resnet(ops, x, depths, bottleneck):
    x = ops.max_pool(ops.relu(ops.norm(ops.conv(x, "conv1", 64, 7, 2), "bn1")))
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            convs = (
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            y = x
            for number, geometry in enumerate(convs, 1):
                y = ops.relu(y) if number > 1 else y
                y = ops.norm(ops.conv(y, f"{name}.conv{number}", *geometry), f"{name}.bn{number}")
            if stride > 1 or ops.channels(x) != ops.channels(y):
                x = ops.conv(x, f"{name}.downsample.0", ops.channels(y), 1, stride)
                x = ops.norm(x, f"{name}.downsample.1")
            x = ops.relu(ops.add(x, y))
    return ops.classify(ops.mean(x), "fc")


def inverted_residuals(ops, x, stages, activation, excites):
    act = getattr(ops, activation)
    x = act(ops.norm(ops.conv(x, "conv_stem", 32, 3, 2), "bn1"))
    for stage, (expansion, width, depth, first_stride, window) in enumerate(stages):
        for block in range(depth):
            name, stride, y = f"blocks.{stage}.{block}", 1 if block else first_stride, x
            norms = (f"{name}.bn{number}" for number in (1, 2, 3))
            if expansion > 1:
                y = act(ops.norm(ops.conv(y, f"{name}.conv_pw", expansion * ops.channels(x)), next(norms)))
            wide = ops.channels(y)
            y = act(ops.norm(ops.conv(y, f"{name}.conv_dw", wide, window, stride, wide), next(norms)))
            if excites:
                gate = act(ops.conv(ops.mean(y), f"{name}.se.conv_reduce", ops.channels(x) // 4, bias=True))
                y = ops.multiply(y, ops.sigmoid(ops.conv(gate, f"{name}.se.conv_expand", wide, bias=True)))
            y = ops.norm(ops.conv(y, f"{name}.conv_pw{'l' * (expansion > 1)}", width), next(norms))
            x = ops.add(x, y) if block else y
    return ops.classify(ops.mean(act(ops.norm(ops.conv(x, "conv_head", 1280), "bn2"))), "classifier")


def unet(ops, x, widths=(32, 64, 128, 256)):
    def twice(x, name, width):
        for number in (1, 2):
            x = ops.relu(ops.norm(ops.conv(x, f"{name}.conv{number}", width, 3), f"{name}.bn{number}"))
        return x

    skips = []
    for level, width in enumerate(widths):
        x = twice(ops.max_pool(x) if level else x, f"down{level}", width)
        skips.append(x)
    for level in reversed(range(len(widths) - 1)):
        x = twice(ops.concatenate(ops.double(x), skips[level]), f"up{level}", widths[level])
    return ops.conv(x, "head", 21, bias=True)


# Each stage's expansion, width, depth, first stride and window
_MOBILENET = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
]
_EFFICIENTNET = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
]
NETWORKS = {
    "resnet18": functools.partial(resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "mobilenetv2": functools.partial(
        inverted_residuals, stages=_MOBILENET, activation="relu6", excites=False
    ),
    "resnet50": functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "efficientnet_b0": functools.partial(
        inverted_residuals, stages=_EFFICIENTNET, activation="silu", excites=True
    ),
    "unet": unet,
}


class Ops:
    """Reads `weights`, in torch's order, and draws those that are missing at random."""

    def __init__(self, weights):
        self.weights, self._rng = weights, np.random.default_rng(0)

    def weight(self, name, *shape, around=0.0):
        if name not in self.weights:
            spread = 1.2 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.1
            self.weights[name] = (around + spread * self._rng.standard_normal(shape)).astype(np.float32)
        return self.weights[name]

    def statistics(self, name, channels):
        """A batch norm's mean, variance, scale and bias."""
        centres = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return [self.weight(f"{name}.{key}", channels, around=centre) for key, centre in centres.items()]

    def conv(self, x, name, features, window=1, stride=1, groups=1, bias=False):
        weights = self.weight(f"{name}.weight", features, self.channels(x) // groups, window, window)
        y = self.convolve(x, weights, stride, window // 2, groups)
        return self.add(y, self.per_channel(self.weight(f"{name}.bias", features))) if bias else y


class JaxOps(Ops):
    add, multiply = staticmethod(jnp.add), staticmethod(jnp.multiply)
    relu, relu6 = staticmethod(jax.nn.relu), staticmethod(jax.nn.relu6)
    silu, sigmoid = staticmethod(jax.nn.silu), staticmethod(jax.nn.sigmoid)

    def __init__(self, weights, order="NHWC"):
        super().__init__(weights)
        self._order, self._channel, self._spatial = (
            order,
            order.index("C"),
            (order.index("H"), order.index("W")),
        )

    def channels(self, x):
        return x.shape[self._channel]

    def per_channel(self, values):
        return values.reshape([-1 if axis == "C" else 1 for axis in self._order])

    def convolve(self, x, weights, stride, padding, groups):
        numbers = self._order, "OIHW", self._order
        return jax.lax.conv_general_dilated(
            x, weights, (stride,) * 2, [(padding,) * 2] * 2, None, None, numbers, groups
        )

    def norm(self, x, name):
        mean, variance, scale, bias = map(self.per_channel, self.statistics(name, self.channels(x)))
        return (x - mean) * (jax.lax.rsqrt(variance + EPSILON) * scale) + bias

    def max_pool(self, x):
        moves = [(3, 2, (1, 1)) if axis in "HW" else (1, 1, (0, 0)) for axis in self._order]
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *zip(*moves, strict=True))

    def mean(self, x):
        return x.mean(self._spatial, keepdims=True)

    def double(self, x):
        return jaxops.resize(x, scale=2, axes=self._spatial)

    def concatenate(self, *xs):
        return jnp.concatenate(xs, self._channel)

    def classify(self, x, name):
        weights = self.weight(f"{name}.weight", 1000, self.channels(x))
        return x.reshape(len(x), -1) @ weights.T + self.weight(f"{name}.bias", 1000)


def load_weights(name, trained=TRAINED):
    """Trained where the network has such weights, and else random."""
    weights = {}
    if name in trained:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        stored = load_file(hf_hub_download(trained[name], "model.safetensors"))
        weights = {key: value for key, value in stored.items() if value.ndim}
    count = len(weights)
    jax.eval_shape(
        functools.partial(in_jax, name, weights), jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
    )
    assert count in (0, len(weights)), f"{name} needs weights that its file lacks"
    return weights


def in_jax(name, weights, x, order="NHWC"):
    return NETWORKS[name](JaxOps(weights, order), x)
