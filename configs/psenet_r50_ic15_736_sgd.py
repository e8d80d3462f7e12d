"""The PyTorch version's ICDAR 2015 recipe, and the base of its others: SGD with momentum, and mirrored samples."""

_base_ = "psenet_r50_ic15_736.py"
data = dict(train=dict(flip=True))
train_cfg = dict(optimizer="SGD", momentum=0.99, schedule=(200, 400))
