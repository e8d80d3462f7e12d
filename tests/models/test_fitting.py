import numpy as np
import pytest

from psenet.errors import CheckpointError
from psenet.models.weights.fitting import fit_weights

SHAPES = {"stem.weight": (4, 3), "head.weight": (7, 4), "norm.weight": (4,), "norm.bias": (4,)}


def test_a_complete_fit_is_float32_and_takes_one_line():
    fit = fit_weights(SHAPES, {key: np.ones(shape) for key, shape in SHAPES.items()}, "a.pdparams")
    assert fit.report() == "Loaded 4 of 4 tensors from a.pdparams."
    assert {array.dtype.name for array in fit.arrays.values()} == {"float32"}


def test_a_partial_fit_accounts_for_every_key():
    weights = {"stem.weight": np.ones((4, 3)), "head.weight": np.ones((3, 4)), "fc.bias": np.ones(9)}
    fit = fit_weights(SHAPES, weights, "a.pdparams")
    assert list(fit.arrays) == ["stem.weight"]
    assert fit.missing == ("norm.weight", "norm.bias")
    assert fit.mismatched == (("head.weight", (3, 4), (7, 4)),)
    assert fit.unused == ("fc.bias",)
    assert fit.report().splitlines() == [
        "Loaded 1 of 4 tensors from a.pdparams.",
        "  Starting fresh: head, norm.",
        "  Shapes differ: head.weight is [3, 4] but the model has [7, 4].",
        "  Not used: fc.",
    ]


def test_a_long_list_is_cut_short():
    weights = {"norm.bias": np.ones(4)} | {f"extra{index}.weight": np.ones(1) for index in range(100)}
    assert fit_weights(SHAPES, weights, "a.pdparams").report().endswith("extra3 and 96 more.")


@pytest.mark.parametrize(
    ("weights", "evidence"),
    [
        ({}, "it has no arrays"),
        ({"module.stem.weight": np.ones((4, 3))}, "it has module.stem.weight, and the model has stem.weight"),
        ({"stem.weight": np.ones(1)}, r"stem.weight is \[1\]"),
    ],
)
def test_weights_of_which_nothing_fits_are_an_error(weights, evidence):
    with pytest.raises(CheckpointError, match=f"a.pdparams: nothing in it fits the model: {evidence}"):
        fit_weights(SHAPES, weights, "a.pdparams")
