"""A user's task, with what a resume could get wrong: dropout, a random transform and an unused parameter."""

import os
import time

import numpy as np
from paddle import nn
from paddle.nn import functional as F

import psenet


class Spirals(psenet.Task):
    def __init__(self, length=128):
        self.length = length

    def build_model(self):
        model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1D(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 3))
        model.unused = model.create_parameter([3])
        return model

    def build_dataset(self, split):
        radii = np.linspace(0.1, 1, self.length if split == "train" else 31)
        points = radii * np.exp(1j * (4 * radii + np.arange(len(radii)) % 3 * 2 * np.pi / 3))
        return [(np.float32([point.real, point.imag]), index % 3) for index, point in enumerate(points)]

    def transform(self, item, rng):
        return item[0] + np.float32(rng.normal(0, 0.02, 2)), item[1]

    def loss(self, model, batch):
        if pause := os.environ.get("SPIRALS_PAUSE"):
            time.sleep(float(pause))
        return F.cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model, batch):
        return {"error": F.cross_entropy(model(batch[0]), batch[1])}
