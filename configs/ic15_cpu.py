"""ICDAR 2015 from ImageNet weights, in under an hour on two cores: `psenet train ic15_cpu --nprocs 2`."""

model = dict(
    backbone=dict(type="resnet18", stem="classic", last_stage="thin", pretrained=True),
    detection_head=dict(
        in_channels=192,
        hidden_dim=48,
        loss_text=dict(loss_weight=0.5),
        loss_kernel=dict(loss_weight=0.5, gap_weight=0.2),
    ),
)
data = dict(
    batch_size=8,
    train=dict(type="PSENET_IC15", img_size=192, word_crops=1.0, holdout=0.1),
    test=dict(type="PSENET_IC15"),
)
train_cfg = dict(epoch=33, lr=3e-3, warmup_steps=30, freeze_stages=2, ema=0.99, eval_every=33, tune_thresholds=True)
