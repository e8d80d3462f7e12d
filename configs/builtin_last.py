"""The last steps of `builtin`. Large crops and more photographs show it the backgrounds that it takes for text."""

_base_ = "builtin.py"
data = dict(train=dict(img_size=320, scale=(0.7, 1.5), quarter_turns=0.25, generated_pages=0.3, generated_signs=0.12))
train_cfg = dict(max_steps=170, lr=5e-4, warmup_steps=10, pretrain="checkpoints/builtin", tune_thresholds=False)
test_cfg = dict(min_score=0.72)
