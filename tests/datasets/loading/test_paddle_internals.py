import re
from functools import reduce
from pathlib import Path

import paddle
import pytest

from psenet.datasets.loading import paddle_internals
from tests.runs import linux_only

SOURCE = Path(paddle_internals.__file__)
PRIVATE_NAME = re.compile(r"\b(iterator|paddle)((?:\.\w+)*\._[a-z]\w*)")


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_paddle_still_has_each_private_name_that_the_loader_uses():
    iterator = iter(paddle.io.DataLoader(list(range(99)), num_workers=1))
    roots, used = {"iterator": iterator, "paddle": paddle}, set(PRIVATE_NAME.findall(SOURCE.read_text()))
    missing = [
        root + path
        for root, path in sorted(used)
        if reduce(lambda holder, name: getattr(holder, name, None), path.split(".")[1:], roots[root]) is None
    ]
    list(iterator)
    assert ("iterator", "._workers") in used
    assert not missing, f"Paddle {paddle.__version__} has no {missing}. Adapt {SOURCE.name} before allowing it."


def test_no_other_part_of_loading_uses_a_private_name():
    assert [file.name for file in SOURCE.parent.glob("*.py") if PRIVATE_NAME.search(file.read_text())] == [SOURCE.name]
