"""What Paddle's functions add to a graph. Each has Paddle's signature, and refuses any option that it does not know.

Whatever they refuse or raise, the call runs in Paddle instead, so wrong arguments get Paddle's own error.
"""

import sys

import paddle

from psenet.models.ops.cpu.functions import products, shapes, values, windows  # noqa: F401
from psenet.models.ops.cpu.functions.meanings import MEANINGS, apply

__all__ = ["MEANINGS", "apply"]

# Paddle's own layers find some functions in this module, which may have other objects by the same names.
for _name, _twin in vars(sys.modules["paddle.tensor"]).items():
    if _meaning := MEANINGS.get(id(vars(paddle).get(_name))):
        MEANINGS[id(_twin)] = _meaning
