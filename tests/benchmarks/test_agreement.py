import pytest
from paddle import nn

from benchmarks.agreement.comparison import NUDGES, compare


class Drifting(nn.Layer):
    """In the two tuned calls, its bias gets `factor` times its gradient."""

    def __init__(self, factor):
        super().__init__()
        self.linear = nn.Linear(512, 10)
        self.factors = iter([1] * (1 + NUDGES) + [factor] * 2)

    def forward(self, x):
        bias = self.linear.bias
        return x @ self.linear.weight + bias + (next(self.factors) - 1) * (bias - bias.detach())


@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (1.05, False), (float("nan"), False)])
def test_a_wrong_gradient_of_one_small_parameter_is_found(factor, agrees):
    assert compare(lambda: Drifting(factor), (4, 512)).agrees is agrees
