"""For your own labels: `psenet train finetune --data PATH`. It is fitted to the data and the machine."""

model = dict(
    backbone=dict(type="auto", stem="classic", last_stage="auto", pretrained=True),
    detection_head=dict(
        in_channels=192,
        hidden_dim=48,
        num_classes=2,
        stride=2,
        layout="auto",
        loss_text=dict(loss_weight=0.5, presence_weight=0.12),
        loss_kernel=dict(loss_weight=0.5, gap_weight=0.2),
    ),
)
data = dict(
    batch_size=16,
    train=dict(
        type="TextDataset",
        short_size="auto",
        img_size="auto",
        final_img_size=320,
        word_crops=1,
        weigh_by_words=True,
        quarter_turns=0.1,
        generated_pages="auto",
        holdout="auto",
        min_epoch_size=400,
    ),
)
train_cfg = dict(
    epoch="auto",
    optimizer="Muon",
    lr="auto",
    warmup_steps=30,
    pretrain="auto",
    freeze_stages="auto",
    amp="auto",
    ema=0.99,
    ema_warmup="auto",
    eval_every="auto",
    tune_thresholds=True,
)
test_cfg = dict(score_inside=True, min_score=0.9, min_area=8, bbox_type="fitted")
