"""The PyTorch version's Total-Text recipe, for curved words."""

_base_ = "psenet_r50_ic15_736_sgd.py"
data = dict(train=dict(type="PSENET_TT", min_scale=0.7), test=dict(type="PSENET_TT"))
test_cfg = dict(min_score=0.87, bbox_type="poly", protocol="deteval", result_path="outputs/submit_tt")
