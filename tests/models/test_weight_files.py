import io
import os
import pickle
import re

import numpy as np
import paddle
import pytest
import safetensors.numpy

from psenet.errors import CheckpointError
from psenet.models.weights.files import read_pickle, read_weights, write_arrays

ARRAYS = {
    "conv.weight": np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2),
    "power": np.array(0.9),
    "steps": np.array([3]),
}


def written(arrays):
    stream = io.BytesIO()
    write_arrays(stream, arrays)
    return stream.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_reads_the_weights_that_paddle_saves(tmp_path, protocol):
    state = paddle.nn.BatchNorm2D(3).state_dict()
    path = tmp_path / "model.pdparams"
    paddle.save(state, str(path), protocol=protocol)
    assert read_pickle(path)["StructuredToParameterName@@"] == {key: value.name for key, value in state.items()}
    np.testing.assert_equal(read_weights(path), {key: value.numpy() for key, value in state.items()})


def test_reads_the_optimizer_state_that_paddle_saves(tmp_path):
    layer = paddle.nn.Linear(2, 3)
    schedule = paddle.optimizer.lr.LambdaDecay(0.5, lambda _: np.float64(0.5))
    optimizer = paddle.optimizer.Adam(schedule, parameters=layer.parameters())
    layer(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    paddle.save(optimizer.state_dict(), str(tmp_path / "state.pdopt"))
    state = read_pickle(tmp_path / "state.pdopt")
    assert state["LR_Scheduler"]["last_lr"] == 0.25
    np.testing.assert_allclose(state[f"{layer.weight.name}_moment1_0"], np.full((2, 3), 0.1), rtol=1e-5)


def test_tensors_in_nested_dicts_become_arrays(tmp_path):
    paddle.save({"model": {"weight": paddle.ones([2])}, "epoch": 3}, str(tmp_path / "nested.pdparams"))
    np.testing.assert_equal(read_pickle(tmp_path / "nested.pdparams"), {"model": {"weight": np.ones(2)}, "epoch": 3})


def test_reads_safetensors(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model.safetensors")
    np.testing.assert_equal(read_weights(tmp_path / "model.safetensors"), ARRAYS)


def test_written_arrays_load_here_and_in_plain_paddle(tmp_path):
    path = tmp_path / "model.pdparams"
    path.write_bytes(written(ARRAYS))
    for loaded in (read_weights(path), {key: value.numpy() for key, value in paddle.load(str(path)).items()}):
        assert loaded.keys() == ARRAYS.keys()
        for key, array in ARRAYS.items():
            np.testing.assert_array_equal(loaded[key], array, strict=True)


def test_bytes_depend_only_on_keys_and_values():
    array = ARRAYS["conv.weight"]
    reloaded = pickle.loads(pickle.dumps(array))
    assert written({"a": array, "b": array}) == written({"b": np.asfortranarray(array), "a": reloaded})
    assert written({"a": array}) != written({"a": array + 1})


def test_written_files_name_no_module_that_moved_in_numpy_2():
    assert b"multiarray" not in written(ARRAYS)


def test_a_pickle_that_would_run_code_is_refused_before_it_does(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "model.pdparams"
    path.write_bytes(pickle.dumps({"weight": Call()}))
    with pytest.raises(CheckpointError, match=r"model\.pdparams: holds a reference to \w+\.mkdir"):
        read_pickle(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.pdparams", None, "no such file"),
        ("absent.safetensors", None, "no such file"),
        ("empty.pdparams", b"", "damaged"),
        ("cut.pdparams", written(ARRAYS)[:-40], "damaged"),
        ("page.pdparams", b"<html>Not found</html>", "damaged"),
        ("page.safetensors", b"<html>Not found</html>", "damaged"),
        ("list.pdparams", pickle.dumps([1]), "expected a state dict"),
        ("objects.pdparams", pickle.dumps({"a": np.array([None])}, 4), "holds an array of type object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_fault(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{re.escape(name)}: {message}"):
        read_weights(tmp_path / name)
