"""Four more maps that a PSENet can learn: the text and the kernels of whole lines, and which way is up.

Rules that join words cannot see a table's rules or the grain of a script, and the shape of a box cannot tell a column
of characters from a line on its side. The network sees both. These maps are the last of its output.
"""

from psenet.configs.schema import ModelConfig

MAPS = 4
#: Among the maps (..., maps, h, w). Up is a vector of x and y, whose length is 1 where there is no doubt.
LINES, UP = slice(-4, -2), slice(-2, None)
#: What the targets take for each pixel, after the family's.
TARGET_BYTES = 2
#: In the second of those, a whole turn is this many steps, counted from 1.
ANGLES = 252


def has_own_maps(config: ModelConfig) -> bool:
    """A model of lines needs no second pair of maps for them. So it can start from what a model of words knows."""
    head = config.detection_head
    return not (head.layout is True and config.unit == "lines" and head.num_classes == 2)
