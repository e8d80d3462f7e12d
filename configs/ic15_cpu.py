"""ICDAR 2015 from ImageNet weights, in under an hour on two cores: `psenet train ic15_cpu --nprocs 2`."""

_base_ = "finetune.py"
model = dict(backbone=dict(type="resnet18", last_stage="thin"), detection_head=dict(layout=False))
data = dict(
    train=dict(
        type="PSENET_IC15",
        short_size=736,
        img_size=192,
        final_img_size=288,
        scale=(0.7, 1.8),
        aspect=(0.7, 1.4),
        rotate=15,
        flip=True,
        recolour=0.8,
        random_crops=0.25,
        quarter_turns=0,
        generated_pages=0,
        generated_signs=0.1,
        holdout=0.1,
        min_epoch_size=0,
    ),
    val=dict(short_size=928),
    test=dict(type="PSENET_IC15", short_size=928),
)
train_cfg = dict(epoch=30, lr=2e-3, ema_warmup=True, pretrain=None, freeze_stages=2, eval_every=30)
test_cfg = dict(score_seeds=True, min_score=0.8)
