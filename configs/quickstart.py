"""A small detector for generated words. It needs no download, and trains in minutes on two cores."""

model = dict(
    backbone=dict(type="tiny"),
    detection_head=dict(in_channels=64, hidden_dim=16, num_classes=3),
)
data = dict(
    batch_size=8,
    train=dict(type="GeneratedText", short_size=256, img_size=128, min_scale=0.5, word_crops=0.8),
    val=dict(type="GeneratedText"),
    test=dict(type="GeneratedText"),
)
train_cfg = dict(lr=4e-3, warmup_steps=20, epoch=3, amp="auto", eval_every=1, log_every=50)
test_cfg = dict(min_score=0.85, min_area=16)
