"""The PyTorch version's pre-training: one epoch of SynthText. The `psenet_r50_*_finetune` recipes start from it."""

_base_ = "psenet_r50_ic15_736_sgd.py"
data = dict(train=dict(type="PSENET_Synth", min_scale=0.7, flip=False), test=None)
train_cfg = dict(epoch=1, schedule="polylr")
test_cfg = dict(result_path=None)
