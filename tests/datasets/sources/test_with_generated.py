import numpy as np
import pytest

import psenet
from psenet.configs.schema import TrainData
from psenet.datasets.sources.combined import Repeated
from psenet.datasets.sources.generated import GeneratedText
from psenet.datasets.sources.with_generated import with_generated
from psenet.errors import ConfigError
from tests.runs import TINY


def test_the_shares_are_those_of_an_epoch_however_the_data_is_weighted():
    own = Repeated(GeneratedText("train", 10), 200)
    mixed = with_generated(own, TrainData(type="GeneratedText", generated_pages=0.5, generated_signs=0.25))
    np.testing.assert_allclose([length * weight for length, weight in mixed.weights()], [200, 400, 200])
    assert [mixed.name(index) for index in (9, 10, len(mixed) - 1)] == ["train_9", "train_page_0", "train_sign_99999"]
    assert (mixed[9].short_size, mixed[10].short_size) == (None, 400)


def test_shares_that_leave_no_room_are_refused():
    with pytest.raises(ConfigError, match="leaves no room for the data"):
        psenet.load_config(TINY, {"data.train.generated_pages": 0.6, "data.train.generated_signs": 0.4})
