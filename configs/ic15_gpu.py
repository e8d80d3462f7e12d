"""For GPUs: a ResNet-50 with what helped `ic15_cpu`, mixed precision and SyncBatchNorm."""

_base_ = "psenet_r50_ic15_736.py"
model = dict(
    backbone=dict(stem="classic"),  # which the ImageNet weights fit
    detection_head=dict(loss_text=dict(loss_weight=0.5), loss_kernel=dict(loss_weight=0.5, gap_weight=0.2)),
)
data = dict(train=dict(img_size=640, word_crops=0.85, holdout=0.1))
train_cfg = dict(epoch=300, warmup_steps=300, freeze_stages=2, ema=0.999, amp=True, sync_bn=True, tune_thresholds=True)
