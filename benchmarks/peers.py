"""Other libraries' resizes, each at its best: its preferred memory order, and a reused output.

A peer takes a workload and channels-first data, and yields `(run, to_channels_first)` for each way that
it can do the job.
"""

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import openvino.opset13 as ov_ops
import torch

from benchmarks.timing import THREADS, seconds

torch.set_num_threads(THREADS)
cv2.setNumThreads(THREADS)
onnxruntime.set_default_logger_severity(4)

_REFUSALS = (RuntimeError, cv2.error, onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented,
             onnxruntime.capi.onnxruntime_pybind11_state.Fail)  # fmt: skip


def to_torch(x):
    return (
        torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype.name == "bfloat16"
        else torch.from_numpy(x)
    )


def torch_formats(x):
    yield to_torch(x)
    if x.ndim > 3 and x.shape[1] > 1:
        yield to_torch(x).contiguous(
            memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        )


def torch_resize(workload, tensor):
    linear = ["linear", "bilinear", "trilinear"][len(workload.size) - 1]
    mode = {"nearest": "nearest-exact", "linear": linear, "cubic": "bicubic"}[workload.mode]
    return torch.nn.functional.interpolate(tensor, workload.size, mode=mode, antialias=workload.filters_wide)


def _torch(workload, x):
    for tensor in torch_formats(x):
        yield (lambda tensor=tensor: torch_resize(workload, tensor)), lambda y: y.float().numpy()
        if x.itemsize == 2:  # some modes exist only for float32
            yield (
                (lambda t=tensor: torch_resize(workload, t.float()).to(t.dtype)),
                lambda y: y.float().numpy(),
            )


def _orders(x):
    """The data channels first and channels last, with its spatial axes and the way back."""
    yield x, list(range(2, x.ndim)), np.asarray
    if x.shape[1] > 1:
        yield (
            np.ascontiguousarray(np.moveaxis(x, 1, -1)),
            list(range(1, x.ndim - 1)),
            lambda y: np.moveaxis(y, -1, 1),
        )


def _resized_shape(x, axes, size):
    return [dict(zip(axes, size, strict=True)).get(axis, length) for axis, length in enumerate(x.shape)]


def _opencv(workload, x):
    if workload.filters_wide or len(workload.size) != 2 or x.dtype.name not in ("uint8", "float32"):
        return
    flags = {
        "nearest": [cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT],
        "linear": [cv2.INTER_LINEAR],
        "cubic": [cv2.INTER_CUBIC],
    }
    for data, axes, restore in _orders(x):
        out = np.empty(_resized_shape(data, axes, workload.size), x.dtype)
        images, results = (each.reshape(-1, *each.shape[axes[0] :]) for each in (data, out))
        pairs = list(zip(images, results, strict=True))
        for flag in flags[workload.mode]:

            def run(pairs=pairs, flag=flag, out=out):
                for image, result in pairs:
                    cv2.resize(image, workload.size[::-1], result, interpolation=flag)
                return out

            yield run, restore


def _openvino(workload, x):
    # Its antialiased kernels are unrolled over the output, and take minutes to compile for a large one.
    if x.dtype.name not in ("uint8", "float32") or (
        workload.filters_wide and np.prod(workload.size) > 300**2
    ):
        return
    modes = (
        {"linear": "bilinear_pillow", "cubic": "bicubic_pillow"}
        if workload.filters_wide
        else {"linear": "linear_onnx"}
    )
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": THREADS,
        "PERFORMANCE_HINT": "LATENCY",
    }
    for data, axes, restore in _orders(x):
        # Between two transposes, OpenVINO picks its channels-last kernel and moves no data.
        forward = [0, *sorted(set(range(1, x.ndim)) - set(axes)), *axes]
        parameter = ov_ops.parameter(data.shape, data.dtype)
        resized = ov_ops.interpolate(
            ov_ops.transpose(parameter, forward),
            np.array(workload.size),
            modes.get(workload.mode, workload.mode),
            "sizes",
            axes=np.arange(2, x.ndim),
        )
        model = openvino.Model([ov_ops.transpose(resized, np.argsort(forward))], [parameter])
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        request.set_input_tensor(openvino.Tensor(data, shared_memory=True))

        def run(request=request, keep=data):
            return request.infer(share_outputs=True)[0]

        yield run, restore


def _onnxruntime(workload, x):
    if x.dtype.name not in ("uint8", "float32"):
        return
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    for data, axes, restore in _orders(x):
        out = np.empty(_resized_shape(data, axes, workload.size), x.dtype)
        attributes = {"mode": workload.mode, "antialias": int(workload.filters_wide)}
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **attributes)],
            "resize",
            [onnx.helper.make_tensor_value_info("x", kind, data.shape)],
            [onnx.helper.make_tensor_value_info("y", kind, out.shape)],
            [onnx.numpy_helper.from_array(np.array(out.shape), "sizes")],
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        binding = session.io_binding()
        binding.bind_cpu_input("x", data)
        binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

        def run(session=session, binding=binding, out=out, keep=data):
            session.run_with_iobinding(binding)
            return out

        yield run, restore


PEERS = {"torch": _torch, "OpenCV": _opencv, "OpenVINO": _openvino, "ONNX Runtime": _onnxruntime}


def contenders(workload, x, expected):
    """Each peer's fastest way that gives about the `expected` result, unless it is far behind the best."""
    x, expected = (
        np.ascontiguousarray(np.moveaxis(a, -1, 1) if workload.channels_last else a) for a in (x, expected)
    )
    # Libraries differ by up to a step of the input in where they sample.
    tolerance = 4 + 300 / min(*workload.spatial, *workload.size)
    trials = {}
    for name, peer in PEERS.items():
        for run, restore in _until_refused(peer(workload, x.copy())):
            try:
                error = np.abs(restore(run())[0].astype(np.float32) - expected[0].astype(np.float32)).max()
            except _REFUSALS:
                continue
            time = min(seconds(run) for _ in range(3))
            if error <= tolerance and time < trials.get(name, (np.inf,))[0]:
                trials[name] = time, run
    best = min(time for time, _ in trials.values())
    return {name: run for name, (time, run) in trials.items() if time < 2 * best}


def _until_refused(ways):
    try:
        yield from ways
    except _REFUSALS:
        return


def memory_floor(x, result):
    """Reads as many bytes as `x` has and writes as many as `result` has, into memory that is reused."""
    source, target = (torch.ones(max(each.nbytes // 4, 1)) for each in (x, result))
    return lambda: (source.sum(), target.fill_(1))
