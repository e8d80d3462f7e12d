"""`psenet_r50_ctw` from SynthText weights. Run `psenet train psenet_r50_synth` first."""

_base_ = "psenet_r50_ctw.py"
train_cfg = dict(epoch=520, pretrain="checkpoints/psenet_r50_synth")
