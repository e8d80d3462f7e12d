"""Curved words: the `ic15_cpu` model, fine-tuned on Total-Text in under half an hour on two cores."""

_base_ = "finetune.py"
model = dict(detection_head=dict(loss_text=dict(presence_weight=0)))
data = dict(train=dict(type="PSENET_TT", quarter_turns=0, holdout=0.1), test=dict(type="PSENET_TT"))
train_cfg = dict(pretrain="checkpoints/ic15_cpu")
test_cfg = dict(score_inside=False, score_seeds=True, min_score=0.7, bbox_type="poly", protocol="deteval")
