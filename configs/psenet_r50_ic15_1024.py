"""The PyTorch version's ICDAR 2015 recipe at a short side of 1024. The crops stay at 736."""

_base_ = "psenet_r50_ic15_736_sgd.py"
data = dict(train=dict(short_size=1024), test=dict(short_size=1024))
train_cfg = dict(epoch=580)
