"""`psenet_r50_ic15_736_sgd` from SynthText weights. Run `psenet train psenet_r50_synth` first."""

_base_ = "psenet_r50_ic15_736_sgd.py"
train_cfg = dict(pretrain="checkpoints/psenet_r50_synth")
