"""A classifier of scikit-learn's handwritten digits. From the repository's root: python examples/digits.py"""

import numpy as np
from paddle import nn
from paddle.nn import functional as F
from sklearn.datasets import load_digits

import psenet


class Digits(psenet.Task):
    def __init__(self, width=32):
        self.width = width

    def build_model(self):
        return nn.Sequential(
            nn.Conv2D(1, self.width, 3, padding=1),
            nn.BatchNorm2D(self.width),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(self.width * 8 * 8, 10),
        )

    def build_dataset(self, split):
        digits = load_digits()
        items = list(zip(np.float32(digits.images[:, None] / 16), digits.target, strict=True))
        return items[:1500] if split == "train" else items[1500:]

    def transform(self, item, rng):
        image, label = item
        return np.roll(image, rng.integers(-1, 2), axis=2), label

    def loss(self, model, batch):
        images, labels = batch
        return F.cross_entropy(model(images), labels)

    def evaluate(self, model, batch):
        images, labels = batch
        return {"accuracy": (model(images).argmax(axis=1) == labels).astype("float32").mean()}


if __name__ == "__main__":
    config = {
        "task": {"type": Digits, "width": 64},
        "data": {"batch_size": 32},
        "train_cfg": {"epoch": 10, "optimizer": "AdamW", "schedule": "cosine", "eval_every": 1, "best": "accuracy"},
    }
    result = psenet.train(config, checkpoint="checkpoints/digits", resume=True)
    print(f"Accuracy: {result.metrics['val']['accuracy']:.3f}")
