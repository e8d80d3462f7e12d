"""Tasks as users write them, and some with the mistakes that users make."""

import json
import os
import random
import struct
import time
from pathlib import Path

import lmdb
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

import psenet

LENGTHS = {"train": 30, "val": 11}


def point(index):
    """Four features, and the number of the largest of the first three."""
    features = np.random.default_rng(index).normal(size=4).astype(np.float32)
    return features, int(features[:3].argmax())


def write_points(path):
    with lmdb.open(str(path), map_size=2**20) as environment, environment.begin(write=True) as transaction:
        for index in range(sum(LENGTHS.values())):
            transaction.put(b"%d" % index, struct.pack("4fi", *point(index)[0], point(index)[1]))
    return str(path)


class Stored:
    def __init__(self, transaction, indices):
        self.transaction, self.indices = transaction, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        *features, label = struct.unpack("4fi", self.transaction.get(b"%d" % self.indices[index]))
        return np.float32(features), label


class Network(nn.Layer):
    def __init__(self, width, dropout, batch_norm):
        super().__init__()
        self.idle = nn.Linear(2, 2)  # gets no gradient
        norm = nn.BatchNorm1D(width) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(4, width), norm, nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 3))
        self.bonus = self.create_parameter([3])  # gets one only from a batch with a large feature
        self.register_buffer("calls", paddle.zeros([1], "int64"))

    def classify(self, features):
        self.calls = self.calls + int(self.training)
        large = (features[:, :1] > 1.5).astype("float32")
        return self.layers(features) + (large * self.bonus if large.sum() else 0)


class Points(psenet.Task):
    def __init__(self, width=8, dropout=0.3, batch_norm=True, path=None, fault=None, global_noise=False):
        self.shape, self.fault, self.global_noise = (width, dropout, batch_norm), fault, global_noise
        self.environment = path and lmdb.open(path, readonly=True, lock=False)

    def build_model(self):
        return Network(*self.shape)

    def build_dataset(self, split):
        indices = range(LENGTHS["train"]) if split == "train" else range(LENGTHS["train"], sum(LENGTHS.values()))
        return Stored(self.environment.begin(), indices) if self.environment else [point(index) for index in indices]

    def transform(self, item, rng):
        noise = np.random.normal(size=4) * random.random() if self.global_noise else rng.normal(size=4)
        features = item[0] + np.float32(0.1 * noise)
        return features[: 3 if self.fault == "ragged" and item[1] else 4], item[1]

    def loss(self, model, batch):
        features, labels = batch
        losses = F.cross_entropy(model.classify(features), labels, reduction="none")
        if self.fault == "raise" or (self.fault == "raise late" and model.calls.item() == 4):
            raise KeyError("the task's own mistake")
        if self.fault in ("hang", "exit") and model.calls.item() == 8 and not os.path.exists("struck"):
            Path("struck").touch()
            time.sleep(1000) if self.fault == "hang" else os._exit(3)
        wrong = {
            "vector": losses,
            "number": 1.0,
            "no loss": {"error": losses.mean()},
            "lr": {"loss": losses.mean(), "lr": 1},
        }
        return wrong.get(self.fault, {"loss": losses.mean(), "label": labels.astype("float32").mean()})

    def evaluate(self, model, batch):
        features, labels = batch
        error = (model.classify(features).argmax(axis=1) != labels).astype("float32").mean()
        return {"error": error, "feature": features[:, 0].mean().item(), "flat": 1}


class OwnHooks(Points):
    def collate(self, items):
        features, labels = zip(*items, strict=True)
        return np.stack(features), np.array(labels)

    def build_optimizer(self, model, learning_rate):
        return paddle.optimizer.RMSProp(learning_rate, parameters=model.parameters())


class Bare(psenet.Task):
    """No evaluate, and no arguments."""

    def build_model(self):
        return nn.Linear(4, 3)

    def build_dataset(self, split):
        return [point(index) for index in range(LENGTHS[split])]

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def picture(index):
    """An image of 3 x 16 x 16, and its brightest channel."""
    image = np.random.default_rng(index).normal(size=(3, 16, 16)).astype(np.float32)
    return image, int(image.mean(axis=(1, 2)).argmax())


def convolutional(groups=1):
    layers = [nn.Conv2D(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2D(32, 32, 3, groups=groups), nn.BatchNorm2D(32)]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(32, 3))


class Pictures(Bare):
    def __init__(self, groups=1, has_hook=False, is_stream=False):
        self.groups = groups
        self.has_hook = has_hook
        self.is_stream = is_stream

    def build_model(self):
        model = convolutional(self.groups)
        if self.has_hook:
            model[1].register_forward_post_hook(lambda *_: None)
        return model

    def build_dataset(self, split):
        pictures = map(picture, range(LENGTHS[split]))
        return pictures if self.is_stream else list(pictures)

    def evaluate(self, model, batch):
        return {"error": self.loss(model, batch)}


class Files(Bare):
    """Its items are paths."""

    def __init__(self, root):
        self.root = root

    def build_dataset(self, split):
        return sorted(map(str, Path(self.root).iterdir())) if split == "train" else None

    def transform(self, item, rng):
        return point(int(Path(item).read_text()))


class Habits(Bare):
    """Splits at random, holds on to its model, augments in place, and has a mask of minus infinity."""

    def __init__(self, sizes=()):
        assert isinstance(sizes, list)
        self.order = np.random.permutation(40).tolist()
        self.model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.1))
        self.model.register_buffer("mask", paddle.full([2], -np.inf))

    def build_model(self):
        return self.model

    def build_dataset(self, split):
        random.shuffle(order := list(self.order))
        items = [(*point(index), index, np.zeros(1)) for index in order]
        return paddle.io.random_split(items, [30, 10])[split == "val"]

    def transform(self, item, rng):
        item[3][0] += 1
        random.random(), np.random.random()
        return item

    def loss(self, model, batch):
        journal({"training": model.training, "items": batch[2].tolist(), "touched": batch[3].max().item()})
        return super().loss(model, batch)

    def build_optimizer(self, model, learning_rate):
        weight, bias = model.parameters()
        return paddle.optimizer.Adam(learning_rate, parameters=[{"params": [weight]}, {"params": [bias], "beta1": 0.5}])


class Streamed(Points):
    def build_dataset(self, split):
        yield from super().build_dataset(split)


class StillStream(Streamed):
    def transform(self, item, rng):
        return item


class Restless(Points):
    """It draws numbers wherever it can, and its loss depends on a buffer and on a state that its batches change."""

    def __init__(self, global_noise):
        super().__init__(global_noise=global_noise)
        self.seen = 0.0
        if os.path.exists("apart"):  # as on two machines, its ranks can share no memory
            vars(os).pop("memfd_create", None)

    def collate(self, items):
        features, labels = super().collate(items)
        return features * np.float32(np.random.uniform(0.9, 1.1)), labels

    def loss(self, model, batch):
        self.seen += batch[0].mean().item()
        model.layers[0].weight.stop_gradient = model.calls.item() < 3
        values = super().loss(model, batch)
        return values | {"loss": values["loss"] * (1 + self.seen**2) / model.calls.astype("float32")}

    def evaluate(self, model, batch):
        self.seen += 1
        return super().evaluate(model, batch) | {"seen": self.seen, "noise": paddle.rand([1])}

    def state_dict(self):
        return {"seen": self.seen}

    def set_state_dict(self, state):
        self.seen = state["seen"]


class Paced(Restless):
    """Slow enough to be disturbed, and with no end in sight. Variables give a node other data, or less memory."""

    def build_dataset(self, split):
        length = int(os.environ.get("PACED_LENGTH", 6000)) if split == "train" else LENGTHS["val"]
        return [point(index % 50) for index in range(length)]

    def loss(self, model, batch):
        if len(batch[1]) > int(os.environ.get("PACED_MEMORY", 100)):
            raise MemoryError
        time.sleep(float(os.environ.get("PACED_SECONDS", 0)))
        return super().loss(model, batch)


class RestlessStream(Restless, Streamed):
    pass


class Drifting(Bare):
    def loss(self, model, batch):
        model.bias.set_value(model.bias + 1)
        return super().loss(model, batch)


class Demanding(Points):
    """It counts its calls, unfreezes a layer, has a parameter outside its model, and draws from Paddle's generator."""

    def __init__(self, scheduler):
        super().__init__(dropout=0, batch_norm=False)
        self.scheduler, self.calls = scheduler, 0
        self.temperature = paddle.create_parameter([1], "float32", default_initializer=nn.initializer.Constant(1))

    def build_model(self):
        model = super().build_model()
        model.layers[0].weight.stop_gradient = True
        return model

    def build_optimizer(self, model, learning_rate):
        arguments = {"OneCycleLR": {"total_steps": 15}, "ReduceOnPlateau": {"patience": 0, "mode": "max"}}
        scheduler = getattr(paddle.optimizer.lr, self.scheduler)(learning_rate, **arguments[self.scheduler])
        return paddle.optimizer.Adam(scheduler, parameters=[*model.parameters(), self.temperature])

    def transform(self, item, rng):
        return item[0] + 0.1 * paddle.randn([4]).numpy(), item[1]

    def loss(self, model, batch):
        self.calls += 1
        if self.calls == 4:
            model.layers[0].weight.stop_gradient = False
        return F.cross_entropy(model.layers(batch[0]) * self.temperature, batch[1])

    def evaluate(self, model, batch):
        return super().evaluate(model, batch) | {"calls": self.calls}

    def state_dict(self):
        return {"calls": self.calls}

    def set_state_dict(self, state):
        self.calls = state["calls"]


class Misfit(Bare):
    def __init__(self, fault):
        self.fault = fault

    def build_dataset(self, split):
        return paddle.io.IterableDataset() if self.fault == "stream" else super().build_dataset(split)

    def build_optimizer(self, model, learning_rate):
        return paddle.optimizer.LBFGS(parameters=model.parameters()) if self.fault == "LBFGS" else None


class Unfinished(psenet.Task):
    def build_model(self):
        return nn.Linear(4, 3)


def config(kind="Points", **arguments):
    """Five steps an epoch."""
    return {
        "task": {"type": f"tests.user_tasks:{kind}", **arguments},
        "data": {"batch_size": 6, "num_workers": 0},
        "train_cfg": {"epoch": 3, "lr": 0.05, "eval_every": 1, "best": "-error", "dashboards": []},
    }


def write_config(folder, kind="Points", **arguments):
    Path(folder, "task.json").write_text(json.dumps(config(kind, **arguments)))
    return "task.json"


def journal(row):
    with open("journal", "a") as file:
        file.write(json.dumps(row) + "\n")


def failing(row):
    row.clear()
    raise ValueError("the callback's own mistake")
