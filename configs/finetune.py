"""For your own labels: `psenet train finetune --data PATH`. A ResNet-18 from ImageNet, small enough for a CPU."""

model = dict(
    backbone=dict(type="resnet18", stem="classic", pretrained=True),
    detection_head=dict(in_channels=192, hidden_dim=48),
)
data = dict(
    batch_size=8,
    train=dict(type="TextDataset", img_size=256, word_crops=0.85, holdout=0.15, min_epoch_size=400),
)
train_cfg = dict(epoch=20, warmup_steps=30, eval_every=4, tune_thresholds=True)
