"""For your own labels: `psenet train finetune --data PATH`. It is `ic15_cpu`, fitted to the data and the machine."""

_base_ = "ic15_cpu.py"
model = dict(backbone=dict(last_stage="auto"))
data = dict(
    train=dict(type="TextDataset", short_size="auto", img_size="auto", holdout=0.15, min_epoch_size=400),
    test=None,
)
train_cfg = dict(epoch="auto", eval_every="auto", freeze_stages="auto")
