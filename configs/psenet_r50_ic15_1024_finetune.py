"""`psenet_r50_ic15_1024` from SynthText weights. Run `psenet train psenet_r50_synth` first."""

_base_ = "psenet_r50_ic15_1024.py"
train_cfg = dict(pretrain="checkpoints/psenet_r50_synth")
