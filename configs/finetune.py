"""For your own labels: `psenet train finetune --data PATH`. A ResNet-18 from ImageNet, fitted to data and machine."""

model = dict(
    backbone=dict(type="resnet18", stem="classic", last_stage="auto", pretrained=True),
    detection_head=dict(
        in_channels=192,
        hidden_dim=48,
        loss_text=dict(loss_weight=0.5),
        loss_kernel=dict(loss_weight=0.5, gap_weight=0.2),
    ),
)
data = dict(
    batch_size=8,
    train=dict(
        type="TextDataset",
        short_size="auto",
        img_size="auto",
        final_img_size=384,
        word_crops=1,
        holdout=0.15,
        min_epoch_size=400,
    ),
)
train_cfg = dict(
    epoch="auto",
    lr=3e-3,
    warmup_steps=30,
    freeze_stages="auto",
    amp="auto",
    ema=0.99,
    eval_every="auto",
    tune_thresholds=True,
)
