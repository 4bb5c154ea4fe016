import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import treadle as td
from tests.ops.harness import ALL


class Tagged(td.Tensor):
    pass


def test_from_numpy_shares_memory_both_ways_and_tensor_does_not():
    array = np.zeros((2, 3))[:, ::-2]
    shared, copied = td.from_numpy(array), td.tensor(array)
    array[0, 0] = 1
    shared += 1
    assert shared.tolist() == array.tolist() == [[2, 1], [1, 1]]
    assert copied.sum() == 0


@pytest.mark.parametrize("export", [td.Tensor.numpy, np.asarray, np.from_dlpack, torch.from_dlpack])
def test_an_exported_tensor_shares_its_memory(export):
    x = td.zeros(2, 3)
    exported = export(x.t())
    exported[2, 0] = 5
    x += 1
    assert x.tolist() == exported.T.tolist() == [[1, 1, 6], [1, 1, 1]]


def test_np_array_copies():
    x = td.zeros(2)
    np.array(x)[0] = 1
    assert x.sum() == 0


@pytest.mark.parametrize("source", [np.zeros(2), torch.zeros(2)], ids=["numpy", "torch"])
def test_from_dlpack_shares_memory(source):
    td.from_dlpack(source).add_(1)
    assert source.tolist() == [1, 1]


def test_reshaping_a_shared_array_in_place_leaves_the_tensor_alone():
    array = np.zeros(4)
    x = td.from_numpy(array)
    for shared in (array, x.numpy()):
        shared.resize(2, 2)
    assert (x + 1).shape == (4,)


def test_a_large_array_of_any_strides_is_read_correctly():
    array = np.arange(200.0 * 300).reshape(200, 300)
    for strided in (array.T, array[::-1, ::2], np.broadcast_to(array[0], (200, 300))):
        np.testing.assert_array_equal((td.from_numpy(strided) * 2).numpy(), strided * 2)


def test_history_is_not_dropped_silently():
    x = td.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="detach"):
        x.numpy()
    assert x.numpy(force=True).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["datetime64[s]", object, "U1"])
def test_arrays_of_other_dtypes_are_refused(dtype):
    for make in (td.from_numpy, td.tensor):
        with pytest.raises(TypeError, match="no dtype for"):
            make(np.zeros(2, dtype))


def test_arrays_that_kernels_could_not_read_are_copied_but_not_shared():
    packed = np.ones(2, [("flag", "u1"), ("value", "f4")])["value"]
    for array in (packed, np.ones(2, ">f4")):
        with pytest.raises(ValueError, match="cannot be shared"):
            td.from_numpy(array)
        assert td.tensor(array).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([np.float64(1), 2], td.float64),
        ([np.zeros(2, np.int32)] * 2, td.int32),
        (np.float16(1), td.float16),
        (np.zeros(1, ml_dtypes.bfloat16), td.bfloat16),
        ([td.tensor(1), td.tensor(2.0)], td.float32),
        ([], td.float32),
    ],
)
def test_tensor_infers_its_dtype(data, dtype):
    assert td.tensor(data).dtype is dtype


def test_as_tensor_and_to_copy_only_when_they_must():
    x, array = td.ones(2, requires_grad=True), np.zeros(2)
    assert td.as_tensor(x) is x.to("cpu") is x.to(td.ones(1)) is x.float() is x.cpu() is x
    assert x.to("cpu", td.float32, copy=True) is not x
    assert td.as_tensor(x, dtype=td.float64).grad_fn is not None
    assert np.shares_memory(td.as_tensor(array).numpy(), array)


def test_tensors_of_one_element_stand_in_for_numbers():
    two = td.tensor([2])
    assert ([5, 6, 7][two], float(two), int(td.tensor(2.9)), bool(two)) == (7, 2.0, 2, True)
    assert td.zeros(two.squeeze(), np.int64(3)).view(np.array([3, 2])).shape == (3, 2)
    assert f"{td.tensor(0.5):.2f}" == "0.50"
    with pytest.raises(TypeError, match="integer"):
        range(td.tensor(2.0))


@pytest.mark.parametrize("read", [td.Tensor.item, bool, float])
def test_several_elements_are_no_number(read):
    with pytest.raises(RuntimeError, match=r"one element, but got shape \[2\]"):
        read(td.ones(2))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_have_the_values_and_memory_of_their_own(name, duplicate):
    x = td.eye(2, 3, dtype=getattr(td, name)).t()
    other = duplicate(x)
    x.zero_()
    assert (other.dtype, other.tolist()) == (x.dtype, [[1, 0], [0, 1], [0, 0]])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_class_and_attributes_but_no_hooks(duplicate):
    x = Tagged([1.0]).requires_grad_()
    x.tag = "weight"
    x.register_hook(lambda grad: grad * 0)
    other = duplicate(x)
    other.backward()
    assert (type(other), other.tag, other.grad.item()) == (Tagged, "weight", 1)


def test_deep_copies_keep_gradients_and_shared_memory():
    x = td.zeros(2, 2, requires_grad=True)
    x.grad = td.ones(2, 2)
    other, row = copy.deepcopy([x, x.detach().select(0, 1)])
    row += 1
    assert other.tolist() == [[0, 0], [1, 1]]
    assert x.sum() == 0
    assert other.grad is not x.grad
    assert other.grad.sum() == 4


def test_the_old_constructors_take_sizes_or_data():
    assert (td.Tensor(2, 3).shape, td.Tensor().shape, td.Tensor(td.Size([2])).shape) == (
        (2, 3),
        (0,),
        (2,),
    )
    labels = td.LongTensor([1.5, 2])
    assert (labels.tolist(), labels.type()) == ([1, 2], "treadle.LongTensor")
    assert isinstance(labels.type(td.FloatTensor), td.FloatTensor)
    assert not isinstance(labels, td.FloatTensor)
    assert td.FloatTensor(np.zeros(2)).dtype is td.float32


@pytest.mark.parametrize("name", ["int32", "uint8", "bfloat16", "int64", "complex64"])
def test_a_view_as_another_dtype_shares_the_bytes(name):
    def written(T):
        x = T.arange(12.0).view(3, 4)
        seen = x[::2].view(getattr(T, name))
        seen[0, 1] = 3
        return x.tolist(), seen.tolist()

    assert written(td) == written(torch)


def test_a_view_as_another_dtype_needs_whole_elements_and_real_memory():
    x = td.zeros(4, 4, requires_grad=True)
    assert not x.view(dtype=td.complex64).requires_grad
    for unfit in (x.t(), x[0, :3], x[0, 1:3], x[0, 0]):
        with pytest.raises(RuntimeError, match="whole, aligned elements"):
            unfit.view(td.int64)
    with pytest.raises(td.CaptureError, match=r"view\(dtype\)"):
        td.capture(lambda: x.view(td.int32))()
