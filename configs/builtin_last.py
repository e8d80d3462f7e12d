"""The last hour of `builtin`. Crops from anywhere in the photographs show it the backgrounds that it takes for text."""

_base_ = "builtin.py"
model = dict(detection_head=dict(loss_text=dict(presence_weight=0.12)))
data = dict(
    train=dict(
        img_size=224,
        final_img_size=320,
        scale=(0.65, 1.6),
        random_crops=0.35,
        quarter_turns=0.25,
        generated_pages=0.31,
        generated_signs=0.19,
    )
)
train_cfg = dict(epoch=None, max_steps=2200, lr=1.2e-3, pretrain="checkpoints/builtin", tune_thresholds=False)
test_cfg = dict(seed_score=0.6, score_inside=True, score_seeds=False, min_score=0.9)
