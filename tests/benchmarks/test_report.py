from benchmarks.speed.report import Row, projection


def test_a_row_gives_medians_half_ranges_and_their_ratio():
    row = Row("key", "Work", "ms", [0.009, 0.010, 0.013], "baseline", [0.04], target=4)
    assert str(row) == "| Work | 10.0 ± 2.0 ms | baseline: 40.0 ms | 4.00x | 4x |"


def test_a_missed_target_is_marked():
    assert str(Row("key", "Work", "s", [2], "limit", [1], target=1)).endswith("| 0.500x | 1x, missed |")


def test_the_projection_rounds_cores_up():
    assert projection({"psenet": [0.007]}).endswith("| psenet | 3 | 23 |")
