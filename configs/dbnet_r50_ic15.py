"""DBNet on ICDAR 2015, with the settings of PaddleOCR's det_r50_vd_db. It is for GPUs, and has not been run in full."""

model = dict(
    type="DBNet",
    backbone=dict(type="resnet50", stem="classic", pretrained=True),
    detection_head=dict(
        in_channels=256,
        hidden_dim=64,
        upsample_dim=64,
        k=50,
        loss_probability=dict(type="DiceLoss", loss_weight=5),
        loss_threshold=dict(loss_weight=10),
    ),
)
data = dict(
    batch_size=16,
    train=dict(
        type="PSENET_IC15",
        short_size=736,
        img_size=640,
        scale=(0.5, 3),
        aspect=0,
        brightness=0,
        saturation=0,
        flip=True,
        min_scale=0.4,
        min_text_size=8,
    ),
    test=dict(type="PSENET_IC15"),
)
train_cfg = dict(lr=1e-3, schedule="constant", epoch=1200, optimizer="Adam")
test_cfg = dict(pixel_score=0.3, min_score=0.7, unclip_ratio=1.5, result_path="outputs/submit_ic15.zip")
