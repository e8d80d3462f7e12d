"""`psenet_r50_tt` from SynthText weights. Run `psenet train psenet_r50_synth` first."""

_base_ = "psenet_r50_tt.py"
train_cfg = dict(pretrain="checkpoints/psenet_r50_synth")
