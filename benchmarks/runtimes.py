"""Runs a model in the inference runtimes that are installed. They are shown beside the peers, and are in no ratio."""

import functools
import importlib.util
import io
import warnings
from collections.abc import Callable

import torch

from benchmarks.workloads import Case

Step = Callable[[], object]


def _to_onnx(case: Case) -> bytes:
    model = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(case.function, case.args, model, dynamo=False)
    return model.getvalue()


def _onnxruntime(model: bytes, case: Case) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    feed = {given.name: arg.numpy() for given, arg in zip(session.get_inputs(), case.args)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino(model: bytes, case: Case) -> Step:
    import openvino

    # Left alone it computes in bf16 where the CPU can, and pins the calling thread to a core.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model), "CPU", settings | {"ENABLE_CPU_PINNING": False})
    feed = [arg.numpy() for arg in case.args]
    return lambda: torch.from_numpy(compiled(feed, share_outputs=True)[0])


RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def makers(case: Case) -> dict[str, Callable[[], Step]]:
    model = functools.cache(lambda: _to_onnx(case))
    installed = filter(importlib.util.find_spec, RUNTIMES)
    return {name: lambda name=name: RUNTIMES[name](model(), case) for name in installed}  # type: ignore[misc]
