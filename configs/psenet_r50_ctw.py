"""The PyTorch version's CTW1500 recipe, for curved lines of text."""

_base_ = "psenet_r50_ic15_736_sgd.py"
data = dict(train=dict(type="PSENET_CTW", min_scale=0.7), test=dict(type="PSENET_CTW"))
test_cfg = dict(bbox_type="poly", result_path="outputs/submit_ctw")
