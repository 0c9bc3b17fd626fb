"""The networks of `models.py` in OpenVINO, at its best settings for float32 latency."""

import numpy as np
import openvino
import openvino.opset13 as ov

from benchmarks.models import EPSILON, NETWORKS, Ops
from benchmarks.timing import THREADS

SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "INFERENCE_NUM_THREADS": THREADS,
    "PERFORMANCE_HINT": "LATENCY",
}


class OpenVinoOps(Ops):
    add, multiply = staticmethod(ov.add), staticmethod(ov.multiply)
    relu, silu, sigmoid = staticmethod(ov.relu), staticmethod(ov.swish), staticmethod(ov.sigmoid)

    def relu6(self, x):
        return ov.clamp(x, 0, 6)

    def channels(self, x):
        return x.shape[1]

    def per_channel(self, values):
        return values.reshape(1, -1, 1, 1)

    def convolve(self, x, weights, stride, padding, groups):
        geometry = [stride] * 2, [padding] * 2, [padding] * 2, [1, 1]
        if groups == 1:
            return ov.convolution(x, weights, *geometry)
        return ov.group_convolution(x, weights.reshape(groups, -1, *weights.shape[1:]), *geometry)

    def norm(self, x, name):
        mean, variance, scale, bias = self.statistics(name, self.channels(x))
        return ov.batch_norm_inference(x, scale, bias, mean, variance, EPSILON)

    def max_pool(self, x):
        return ov.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)

    def mean(self, x):
        return ov.reduce_mean(x, [2, 3], True)

    def double(self, x):
        return ov.interpolate(x, np.float32([2, 2]), "linear_onnx", "scales", axes=np.int64([2, 3]))

    def concatenate(self, *xs):
        return ov.concat(list(xs), 1)

    def classify(self, x, name):
        product = ov.matmul(ov.squeeze(x, [2, 3]), self.weights[f"{name}.weight"], False, True)
        return ov.add(product, self.weights[f"{name}.bias"])


def openvino_model(name, weights, shape):
    parameter = ov.parameter(shape, np.float32)
    return openvino.Model([NETWORKS[name](OpenVinoOps(weights), parameter)], [parameter])


def in_openvino(name, weights, images):
    return as_contestant(openvino_model(name, weights, images.shape), images)


def as_contestant(model, images):
    """For channels-first `images`, which it reads in place. It reuses its output."""
    model.reshape(list(images.shape))
    request = openvino.Core().compile_model(model, "CPU", SETTINGS).create_infer_request()
    request.set_input_tensor(openvino.Tensor(images, shared_memory=True))
    return lambda keep=images: request.infer(share_outputs=True)[0]
