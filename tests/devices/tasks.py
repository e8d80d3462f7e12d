"""Tasks that reach into the simulated device."""

import ctypes
import os
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import psenet
from psenet.detection.task import TextDetection
from psenet.launcher.runs import recorder
from tests.runs import TINY
from tests.user_tasks import Bare


def plug_in():
    return ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], "libsim.so")))


def counted(values, inputs):
    """Adds how many copies that wait rank 0's thread has made so far, and whether its batch lies on the device."""
    weight = paddle.distributed.get_world_size() * (paddle.distributed.get_rank() == 0)  # the log has the ranks' mean
    copies = {"reads": weight * plug_in().sim_reads(), "writes": weight * plug_in().sim_writes()}
    return values | copies | {"prefetched": float(inputs.place.is_custom_place())}


class CountingDetector(TextDetection):
    def __init__(self, overrides):
        recorder._BACKUP_SECONDS = (600, 600)  # a backup copies all
        super().__init__(psenet.load_config(TINY, ["data.train.img_size=32", *overrides]))

    def loss(self, model, batch):
        return counted(super().loss(model, batch), batch["images"])


class CountingTask(Bare):
    def __init__(self, copies=0):
        recorder._BACKUP_SECONDS = (600, 600)
        self.copies = copies

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1D(32), nn.Linear(32, 32), nn.Linear(32, 3))

    def loss(self, model, batch):
        for _ in range(self.copies):
            paddle.to_tensor([1.0])
        return counted({"loss": super().loss(model, batch)}, batch[0])


class Recomputed(Bare):
    """A layer's gradient arrives once for each use."""

    def build_model(self):
        return paddle.nn.Linear(4, 4, weight_attr=paddle.nn.initializer.Assign(np.arange(16).reshape(4, 4) / 16))

    def loss(self, model, batch):
        features, labels = batch
        features.stop_gradient = False
        for _ in range(2):
            features = recompute(model, features, preserve_rng_state=False)
        return paddle.nn.functional.cross_entropy(features, labels)


class Failing(Bare):
    def __init__(self, fault):
        self.fault = fault

    def loss(self, model, batch):
        if model.training and paddle.distributed.get_rank() == 1:
            getattr(plug_in(), f"sim_{self.fault}")()
            paddle.zeros([2**24])
        return super().loss(model, batch)
