"""Modules, parameters and containers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import treadle as td
from treadle import nn
from treadle.core import epoch


def tree(library):
    """A model with a shared module, a tied weight, and every kind of container and buffer."""
    nn = library.nn
    model, shared = nn.Module(), nn.Linear(2, 2)
    model.scale = nn.Parameter(library.ones(2))
    model.register_buffer("kept", library.zeros(2))
    model.register_buffer("cache", library.zeros(2), persistent=False)
    model.register_buffer("absent", None)
    model.blocks = nn.ModuleList([shared, nn.Sequential(nn.BatchNorm1d(2), shared)])
    model.heads = nn.ModuleDict({"b": nn.Linear(2, 2, bias=False), "a": nn.ReLU()})
    model.heads["b"].weight = shared.weight
    model.extra = nn.ParameterList([library.zeros(1), library.zeros(3)])
    model.named = nn.ParameterDict({"gain": library.zeros(1)})
    return model


def snapshot(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


@pytest.mark.parametrize(
    "walk",
    [
        lambda m: m.state_dict().items(),
        lambda m: m.named_children(),
        lambda m: m.named_modules(),
        lambda m: m.named_modules(remove_duplicate=False),
        lambda m: m.named_parameters(),
        lambda m: m.named_parameters("net", remove_duplicate=False),
        lambda m: m.named_parameters(recurse=False),
        lambda m: m.named_buffers(),
    ],
)
def test_names_and_their_order_are_those_of_pytorch(walk):
    assert [name for name, _ in walk(tree(td))] == [name for name, _ in walk(tree(torch))]


def test_parts_are_found_by_their_paths():
    model = tree(td)
    assert model.get_submodule("blocks.1.1") is model.blocks[0]
    assert model.get_parameter("extra.1") is model.extra[-1]
    assert model.get_buffer("kept") is model.kept
    with pytest.raises(AttributeError, match="ModuleList has no submodule '7'"):
        model.get_submodule("blocks.7")


def test_assignments_that_would_lose_a_part_are_refused():
    model = tree(td)
    for name in "scale", "blocks":
        with pytest.raises(TypeError, match=f"Module.{name}: expected a .* but got Tensor"):
            setattr(model, name, td.ones(2))
    with pytest.raises(KeyError, match="already has"):
        model.register_buffer("scale", td.ones(2))
    with pytest.raises(KeyError, match="without dots"):
        model.add_module("a.b", nn.ReLU())
    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        nn.Module.__new__(nn.Module).layer = nn.ReLU()


def test_a_name_can_change_its_kind():
    model = nn.Module()
    model.part = None
    model.part = nn.Parameter(td.ones(1))
    model.part = nn.Linear(1, 1, bias=False)
    assert list(model.state_dict()) == ["part.weight"]
    del model.part
    assert not hasattr(model, "part")


def test_an_error_inside_a_property_is_not_hidden():
    class Model(nn.Module):
        @property
        def width(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        _ = Model().width


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("named.gain"), "Missing key.*'named.gain'"),
        (lambda state: state.update(other=td.ones(1)), "Unexpected key.*'other'"),
        (lambda state: state.update({"extra.1": td.ones(4)}), r"extra.1: expected \[3\].*\[4\]"),
        (lambda state: state.update({"extra.1": [1, 2, 3]}), "tensor for extra.1, but got list"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    model, state = tree(td), tree(td).state_dict()
    before = snapshot(model)
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert snapshot(model) == before


def test_weights_from_before_batch_norms_counted_their_batches_load():
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    assert nn.BatchNorm1d(2).load_state_dict(state) == ([], [])


def test_loading_copies_into_the_same_parameters_unless_it_assigns():
    model, weight = nn.Linear(1, 1), td.tensor([[7.0]], dtype=td.float64)
    original = model.weight
    assert model.load_state_dict({"weight": weight, "x": 1}, strict=False) == (["bias"], ["x"])
    assert model.weight is original
    assert (original.item(), original.dtype) == (7, td.float32)
    model.load_state_dict({"weight": weight, "bias": weight[0]}, assign=True)
    assert isinstance(model.weight, nn.Parameter)
    assert model.weight.dtype is td.float64


def test_conversion_keeps_parameters_tied_and_integers_whole():
    model = tree(td)
    scale = model.scale
    scale.grad = td.ones(2)
    model.double()
    assert model.scale is scale
    assert scale.dtype is scale.grad.dtype is model.cache.dtype is td.float64
    assert model.heads["b"].weight is model.blocks[0].weight
    assert model.blocks[1][0].num_batches_tracked.dtype is td.int64
    with pytest.raises(TypeError, match="floating"):
        model.to(td.int32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent_and_keep_their_ties(duplicate):
    model = tree(td)
    model.scale.requires_grad = False
    model.scale.tag = "no decay"
    other = duplicate(model)
    assert snapshot(other) == snapshot(model)
    assert other.heads["b"].weight is other.blocks[0].weight
    assert (other.scale.requires_grad, other.scale.tag) == (False, "no decay")
    other.scale.zero_()
    assert model.scale.tolist() == [1, 1]


def test_parameters_and_buffers_are_aligned_and_contiguous():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    for each in model, copy.deepcopy(model).double():
        for tensor in each.state_dict().values():
            assert tensor.is_contiguous()
            assert tensor.numpy().ctypes.data % 64 == 0


def test_a_parameter_shares_memory_with_the_tensor_that_it_is_made_of():
    data = td.ones(3) * 2
    parameter = nn.Parameter(data)
    again = nn.Parameter(parameter.data)
    data.fill_(5)
    assert parameter.tolist() == again.tolist() == [5, 5, 5]
    assert type(parameter * 2) is td.Tensor


def test_hooks_change_arguments_and_outputs_in_order_until_removed():
    model = nn.Identity()
    model.register_forward_pre_hook(lambda module, args: args[0] + "a")
    model.register_forward_pre_hook(
        lambda module, args, kwargs: ((), {"input": args[0] + "b"}), with_kwargs=True
    )
    model.register_forward_hook(lambda module, args, out: out + "d")
    with model.register_forward_hook(lambda module, args, out: out + "c", prepend=True):
        assert model("") == "abcd"
    assert model("") == "abd"


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.eval(),
        lambda m: setattr(m, "temperature", 2.0),
        lambda m: setattr(m, "kept", td.ones(2)),
        lambda m: delattr(m, "scale"),
        lambda m: m.blocks.append(nn.ReLU()),
        lambda m: m.heads.pop("a"),
        lambda m: m.register_forward_hook(print),
    ],
)
def test_every_change_starts_a_new_epoch(change):
    model = tree(td)
    before = epoch.current
    model.train()
    assert epoch.current == before
    change(model)
    assert epoch.current != before


@pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])
def test_rows_of_modules_are_edited_as_in_pytorch(kind):
    def edited(nn):
        row = getattr(nn, kind)()
        row.extend([nn.Linear(1, n) for n in (1, 2, 3, 4)])
        row.insert(1, nn.Linear(1, 5))
        del row[0]
        row[-1] = nn.Linear(1, 6)
        row.append(row.pop(1))
        return [[(k, m.out_features) for k, m in r.named_children()] for r in (row, row[1:3])]

    assert edited(nn) == edited(torch.nn)


def test_freezing_and_clearing_reach_all_parameters():
    model = nn.Sequential(nn.Linear(1, 1))
    model(td.ones(1)).backward()
    model.zero_grad(set_to_none=False)
    assert [p.grad.item() for p in model.parameters()] == [0, 0]
    model.requires_grad_(False).zero_grad()
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [(False, None)] * 2


def test_a_model_prints_as_in_pytorch():
    def build(nn):
        return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Tanh(), nn.Dropout(0.1)))

    assert repr(build(nn)) == repr(build(torch.nn))


def test_containers_of_parameters_print_them_and_find_them():
    model = tree(td)
    assert repr(model.extra) == "ParameterList(\n  (0): float32[1]\n  (1): float32[3]\n)"
    assert repr(model.named) == "ParameterDict((gain): float32[1])"
    assert model.named.get("gain") is model.named["gain"]
    assert model.named.get("other") is None


def test_a_model_is_freed_by_reference_counts_alone():
    gc.disable()
    try:
        weight = weakref.ref(tree(td).blocks[0].weight)
        assert weight() is None
    finally:
        gc.enable()


def with_notes(nn):
    class Noted(nn.Linear):
        note = "none"

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    return nn.Sequential(Noted(2, 2), nn.Linear(2, 2))


def test_extra_state_is_saved_and_loaded_under_pytorchs_keys():
    source, target = with_notes(nn), with_notes(nn)
    source[0].note = "trained"
    state = source.state_dict()
    assert list(state) == list(with_notes(torch.nn).state_dict())
    target.load_state_dict(state)
    assert target[0].note == "trained"
    del state["0._extra_state"]
    assert target.load_state_dict(state, strict=False).missing_keys == ["0._extra_state"]
