"""ICDAR 2015 from ImageNet weights, in under an hour on two cores: `psenet train ic15_cpu --nprocs 2`."""

_base_ = "finetune.py"
model = dict(backbone=dict(type="resnet18", last_stage="thin"))
data = dict(
    train=dict(type="PSENET_IC15", short_size=736, img_size=192, holdout=0.1, min_epoch_size=0),
    test=dict(type="PSENET_IC15"),
)
train_cfg = dict(epoch=36, pretrain=None, freeze_stages=2, eval_every=36)
