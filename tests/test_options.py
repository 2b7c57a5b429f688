"""Options and errors, as they reach a user through torch.compile."""

import inspect
import pickle
import runpy

import pytest
import torch

import npu_inductor
from npu_inductor import errors
from npu_inductor.options import Options


@pytest.fixture(autouse=True)
def compiled_anew():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frezing": True}}, "unknown option 'frezing'. Did you mean 'freezing'"),
        ({"options": {"target": "acsend"}}, "cannot be 'acsend'. Did you mean 'ascend'"),
        ({"options": {"graphs": "true"}}, "Did you mean True"),
        ({"options": {"check_numerics": 1}}, "Did you mean True"),
        ({"options": {"fallback": None}}, "Valid: 'allow', 'error'"),
        ({"options": {"cann_version": 9.1}}, "takes a string"),
        ({"options": {"cann_version": "new"}}, "not a CANN version"),
        ({"options": {"soc": "Ascend910B33"}}, "Did you mean 'Ascend910B3'"),
        ({"mode": "reduce_overhead"}, "Did you mean 'reduce-overhead'"),
        ({"options": {"epilogue_fusion": True}}, "'epilogue_fusion' is Inductor's, and has no equivalent here. Valid"),
        ({"options": {"trace.graph-diagram": True}}, "is Inductor's"),
        ({"options": {"triton.cudagraphs": "yes"}}, "'triton.cudagraphs' cannot be 'yes'"),
    ],
)
def test_a_bad_option_names_the_nearest(settings, message):
    with pytest.raises(errors.OptionError, match=message):
        torch.compile(lambda x: x + 1, backend="npu", **settings)(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "mode", "ours"),
    [
        (None, "reduce-overhead", {"graphs": True}),
        (None, "max-autotune", {"graphs": True, "autotune": True}),
        (None, "max-autotune-no-cudagraphs", {"autotune": True}),
        ({"triton.cudagraphs": False}, "max-autotune", {"graphs": False, "autotune": True}),
        ({"fallback_random": True, "freezing": True}, None, {"random": "eager", "freezing": True}),
        ({"max-autotune": True, "max_autotune_gemm": False}, None, {"autotune": True}),
        ({"graphs": False, "triton.cudagraphs": True}, None, {"graphs": False}),
    ],
)
def test_modes_and_inductors_options_have_equivalents(options, mode, ours):
    assert Options.parse(options, mode) == Options.parse(ours) != Options.parse()


def test_explain_checks_options_even_with_nothing_to_compile():
    with pytest.raises(errors.OptionError, match="must be a dict"):
        npu_inductor.explain(lambda: 1, options=["freezing"])


@pytest.mark.parametrize(
    "kind", [kind for _, kind in inspect.getmembers(errors, inspect.isclass) if kind.__module__ == errors.__name__]
)
def test_every_error_is_ours_and_can_cross_processes(kind):
    copy = pickle.loads(pickle.dumps(kind("the cause")))
    assert isinstance(copy, npu_inductor.Error) and "the cause" in str(copy)


def test_fallback_error_names_the_op_and_the_line():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: torch.linalg.det(x), lambda x: x.sum(), (x,))

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(errors.FallbackError, match=rf"linalg_det.* at .*test_options.py:{line} would run eagerly"):
        torch.compile(function, backend="npu", options={"fallback": "error"})(torch.eye(2))


def test_fallback_error_allows_library_calls():
    report = npu_inductor.explain(lambda x: x @ x, torch.eye(2), options={"fallback": "error", "target": "ascend"})
    assert [call.op for call in report.library_calls] == ["aten.mm.default"]


@pytest.mark.parametrize(("variable", "message"), [("PATH", "none was found"), ("CXX", "which was not found")])
def test_a_missing_compiler_says_what_to_install(variable, message, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(errors.ToolchainError, match=rf"{message}.*apt install g\+\+"):
        torch.compile(lambda x: x + 1, backend="npu")(torch.ones(2))


@pytest.mark.parametrize("target", ["host", "ascend"])
def test_a_file_name_stays_inside_its_comment(target, tmp_path):
    folder = tmp_path / "*" / "a \"b\" 'c' {{ x }} %s {0} coding: utf-7 KERNEL_NAME ??" / "模型\r\x1b[2J"
    folder.mkdir(parents=True)
    (path := folder / "model.py\\").write_text("def function(x, i):\n    return (x * 2)[i]\n")
    function, x = runpy.run_path(str(path))["function"], torch.arange(4.0)
    compiled = torch.compile(function, backend="npu", options={"target": target})
    with npu_inductor.record() as report:
        assert compiled(x, torch.tensor([3])).tolist() == [6]
    assert report.kernels[0].locations == (f"{path}:2",)
    assert "{{ x }}" in report.kernels[0].source and "\x1b" not in str(report)
    with pytest.raises(IndexError) as caught:
        compiled(x, torch.tensor([4]))
    assert str(path) in str(caught.value)
