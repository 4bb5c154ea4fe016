"""The arguments of `export`, its file, and what it refuses."""

import io
import subprocess
import sys

import onnx
import pytest

import treadle as td
from tests.onnx.support import assert_agrees, export_and_check, run
from treadle import nn

BATCH = {"x": {0: "batch"}}


def shape_of(value):
    return [x.dim_param or x.dim_value for x in value.type.tensor_type.shape.dim]


def test_the_file_has_the_names_and_the_weights(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.BatchNorm1d(4))
    model[2].eval()
    axes = {"features": {0: "batch"}, "scores": {0: "batch"}}
    names = {"input_names": ["features"], "output_names": ["scores"]}
    td.onnx.export(model, td.randn(1, 3), tmp_path / "m.onnx", dynamic_axes=axes, **names)
    assert [m.training for m in model.modules()] == [True, True, True, False]

    proto = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(proto, full_check=True)
    ends = {x.name: shape_of(x) for x in [*proto.graph.input, *proto.graph.output]}
    assert ends == {"features": ["batch", 3], "scores": ["batch", 4]}
    assert {x.name for x in proto.graph.initializer} >= {"0.weight", "2.running_var"}
    assert [x.op_type for x in proto.graph.node] == ["Gemm", "BatchNormalization", "Identity"]
    assert_agrees(proto, model.eval(), td.randn(7, 3))


def test_arguments_and_results_may_be_nested_and_the_file_an_object():
    def model(pair, scale, *, shift):
        return {"sum": (pair[0] + pair[1]) * scale + shift, "rest": [None, pair[0].t()]}

    file, pair, shift = io.BytesIO(), [td.randn(2, 3), td.randn(2, 3)], td.ones(3)
    axes = {"pair_0": [0], "pair_1": [-2]}
    td.onnx.export(model, (pair, 2.5), file, kwargs={"shift": shift}, dynamic_axes=axes)
    proto = onnx.load_from_string(file.getvalue())
    assert [x.name for x in proto.graph.input] == ["pair_0", "pair_1", "shift"]
    assert_agrees(proto, lambda p, s: model(p, 2.5, shift=s), [td.randn(4, 3)] * 2, shift)


def test_sizes_that_are_equal_by_chance_stay_apart():
    proto = td.onnx.export(lambda x: x.t().flatten(), td.randn(3, 3), dynamic_axes={"x": [0, 1]})
    assert shape_of(proto.graph.output[0]) == ["x_dim_0*x_dim_1"]
    layer = nn.MultiheadAttention(4, 2)
    example, other = (td.randn(4, 4, 4),), (td.randn(3, 5, 4),)
    export_and_check(lambda x: layer(x, x, x), example, other, axes=("time", "batch"))


@pytest.mark.parametrize(
    ("model", "fitting", "unfit"),
    [
        (lambda x: x * 2 if len(x) < 6 else x, 5, 6),
        (lambda x: x.sum() if len(x) == 1 else x.sum() * 2, 2, 1),
        (lambda x: x + td.arange(8.0)[: len(x)], 8, 9),
    ],
)
def test_a_size_that_the_trace_does_not_hold_for_fails_to_run(model, fitting, unfit):
    proto = export_and_check(model, (td.randn(4),), (td.randn(fitting),))
    with pytest.raises(IndexError):
        run(proto, td.randn(unfit))


def test_a_check_on_values_fails_the_run():
    proto = export_and_check(lambda x: nn.functional.one_hot(x, 3), (td.tensor([0, 2]),))
    with pytest.raises((IndexError, RuntimeError), match="bounds"):
        run(proto, td.tensor([3]))


def test_what_the_model_stores_while_it_is_traced_is_taken_back():
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = x * 2
            self.sizes.append(len(x))
            return self.last

    model = Remembering()
    model.last, model.sizes = None, []
    proto = td.onnx.export(model, td.ones(2), dynamic_axes=BATCH)
    assert (model.last, model.sizes) == (None, [])
    assert_agrees(proto, model, td.randn(3))


COUNT = td.zeros(())


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (lambda x: td.linalg.inv(x.t() @ x), "no operator for inv"),
        (lambda x: td.fft.rfft(x).abs(), "complex"),
        (lambda x: x if x.sum() > 0 else -x, "needs the value"),
        (lambda x: x + td.randn_like(x), "random numbers"),
        (lambda x: x + COUNT.add_(1), "keeps no state"),
        (lambda x: sum(x[i] for i in range(len(x))), "'batch' cannot be dynamic"),
        (lambda x: x.view(12), "'batch' cannot be dynamic"),
        (lambda x: x.t().short() @ x.short(), "does not accept"),
    ],
)
def test_what_cannot_be_exported_names_the_line_and_leaves_the_file(model, complaint, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    line = f"test_export.py:{model.__code__.co_firstlineno} "
    with pytest.raises(td.CaptureError, match=f"(?s){complaint}.*{line}"):
        td.onnx.export(model, td.randn(4, 3), path, dynamic_axes=BATCH)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert COUNT == 0


def test_an_example_of_one_that_the_model_treats_apart_is_refused():
    with pytest.raises(td.CaptureError, match="larger example"):
        td.onnx.export(lambda x: x if len(x) == 1 else -x, td.ones(1), dynamic_axes=BATCH)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dynamic_axes": {"z": [0]}}, r"has \['z'\], but the inputs are \['x'\]"),
        ({"dynamic_axes": {"x": [2]}}, "some of its 2 axes"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, "both the size 4 and the size 3"),
        ({"input_names": ["a", "b"]}, "up to 1 names"),
        ({"output_names": "y"}, "list of"),
        ({"output_names": ["x"]}, "distinct names"),
        ({"opset_version": 999}, "opset_version of up to"),
    ],
)
def test_bad_arguments_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        td.onnx.export(lambda x: -x, td.ones(4, 3), **options)


def test_a_pytorch_script_exports(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch.onnx\n"
        "torch.onnx.export(torch.nn.Linear(2, 3), torch.ones(1, 2), 'linear.onnx', "
        "export_params=True, opset_version=18, do_constant_folding=True)"
    )
    command = [sys.executable, "-m", "treadle", "run", "--as-torch", script]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert run(onnx.load(tmp_path / "linear.onnx"), td.ones(1, 2))[0].shape == (1, 3)
