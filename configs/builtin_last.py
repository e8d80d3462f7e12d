"""The last hour of `builtin`. It has more photographs, and more crops of their backgrounds."""

_base_ = "builtin.py"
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
