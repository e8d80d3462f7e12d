"""Most of the model in the package: `ic15_cpu`, trained on with generated pages and with the layout's maps."""

_base_ = "ic15_cpu.py"
model = dict(backbone=dict(pretrained=False), detection_head=dict(layout=True))
data = dict(
    train=dict(
        scale=(0.65, 1.7),
        aspect=(0.8, 1.25),
        rotate=6,
        flip=False,
        quarter_turns=0.4,
        recolour=0.5,
        generated_pages=0.52,
        generated_signs=0.22,
    ),
    test=None,
)
# The holdout has only photographs, so a comparison with the start could not show what this run gains on pages.
train_cfg = dict(epoch=6, lr=1.5e-3, pretrain="checkpoints/ic15_cpu", forget_start=True, eval_every=6)
test_cfg = dict(seed_score=0.6, score_seeds=False, min_score=0.9)
