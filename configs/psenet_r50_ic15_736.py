"""The original's recipe: ResNet-50 on ICDAR 2015, 600 epochs of Adam. It is meant for GPUs."""

model = dict(
    type="PSENet",
    backbone=dict(type="resnet50", pretrained=True),
    neck=dict(type="FPN", in_channels=(256, 512, 1024, 2048), out_channels=128),
    detection_head=dict(
        type="PSENet_Head",
        in_channels=1024,
        hidden_dim=256,
        num_classes=7,
        loss_text=dict(type="DiceLoss", loss_weight=0.7),
        loss_kernel=dict(type="DiceLoss", loss_weight=0.3),
    ),
)
data = dict(
    batch_size=16,
    train=dict(
        type="PSENET_IC15",
        split="train",
        is_transform=True,
        img_size=736,
        short_size=736,
        kernel_num=7,
        min_scale=0.4,
        read_type="cv2",
    ),
    test=dict(type="PSENET_IC15", split="test", short_size=736, read_type="cv2"),
)
train_cfg = dict(lr=1e-3, schedule="polylr", epoch=600, optimizer="Adam")
test_cfg = dict(
    min_score=0.85,
    min_area=16,
    kernel_num=7,
    bbox_type="rect",
    result_path="outputs/submit_ic15.zip",
)
