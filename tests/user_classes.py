"""Data sets as users write them, and some that misbehave on request."""

import functools
import json
import os
import struct
import sys
import time
import traceback
from pathlib import Path

import cv2
import lmdb

from psenet.datasets.sources.generated import GeneratedText


def generated_item(index):
    record = GeneratedText("train", 1000)[index]
    return {"image": record.image, "polygons": [word.polygon.tolist() for word in record.instances]}


def encode(index):
    item = generated_item(index)
    labels = json.dumps(item["polygons"]).encode()
    return struct.pack("<I", len(labels)) + labels + cv2.imencode(".png", item["image"][..., ::-1])[1].tobytes()


def decode(data):
    end = 4 + struct.unpack_from("<I", data)[0]
    return {"image": data[end:], "polygons": json.loads(data[4:end])}


def write_lmdb(path, count):
    Path(path).mkdir()  # on Windows lmdb garbles the name of a folder that it makes itself
    with lmdb.open(str(path), map_size=2**26) as environment, environment.begin(write=True) as transaction:
        for index in range(count):
            transaction.put(b"%d" % index, encode(index))
    return str(path)


def write_flat_file(path, count):
    Path(path).write_bytes(b"".join(struct.pack("<I", len(data)) + data for data in map(encode, range(count))))
    return str(path)


class HoldsEnvironment:
    def __init__(self, path):
        self.env = lmdb.open(path, readonly=True, max_readers=1)

    def __len__(self):
        return self.env.stat()["entries"]

    def __getitem__(self, index):
        with self.env.begin() as transaction:
            return decode(transaction.get(b"%d" % index))


class HoldsTransaction:
    def __init__(self, path):
        self.txn = lmdb.open(path, readonly=True, lock=False).begin()

    def __len__(self):
        return self.txn.stat()["entries"]

    def __getitem__(self, index):
        return decode(self.txn.get(b"%d" % index))


class OpensLmdbLate:
    """The usual workaround: count, close, and open again at the first read."""

    def __init__(self, path):
        with lmdb.Environment(path, readonly=True, lock=False) as environment:
            self.length = environment.stat()["entries"]
        self.path, self.env = path, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.env = self.env or lmdb.open(self.path, readonly=True, lock=False)
        return decode(self.env.begin().get(b"%d" % index))


class CachesEnvironment:
    """The other usual workaround: one environment for the whole process."""

    open = staticmethod(functools.cache(lambda path: lmdb.open(path, readonly=True, lock=False)))

    def __init__(self, path):
        self.txn = lmdb.Transaction(self.open(path))

    __len__, __getitem__ = HoldsTransaction.__len__, HoldsTransaction.__getitem__


class HoldsFile:
    def __init__(self, path):
        self.file = open(path, "rb")  # noqa: SIM115
        self.spans = []
        while size := self.file.read(4):
            self.spans.append((self.file.tell(), struct.unpack("<I", size)[0]))
            self.file.seek(self.spans[-1][1], os.SEEK_CUR)

    def __len__(self):
        return len(self.spans)

    def __getitem__(self, index):
        start, size = self.spans[index]
        self.file.seek(start)
        time.sleep(0.002)  # another thread on the same handle would move it now
        return decode(self.file.read(size))


def is_being_fingerprinted():
    """The parent reads some items before any rank starts, to check them and to tell data sets apart."""
    readers = ("_sample", "digest_of_sample", "unit_of")
    return any(frame.f_code.co_name in readers for frame, _ in traceback.walk_stack(sys._getframe()))


class Misbehaves:
    """The tiny config's images. Reading record `at` does `fault`, only the first time if `once` names a file."""

    def __init__(self, length=24, at=None, fault=None, once=None, journal=None):
        self.length, self.at, self.fault, self.once, self.journal = length, at, fault, once, journal

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if is_being_fingerprinted():
            return generated_item(index)
        if self.journal:
            with open(self.journal, "a") as file:
                file.write(f"{index}\n")
        if index == self.at and not (self.once and os.path.exists(self.once)):
            if self.once:
                Path(self.once).touch()
            self.misbehave()
        return generated_item(index)

    def misbehave(self):
        if self.fault == "raise":
            raise ValueError("this record is cursed")
        if self.fault == "stop iteration":
            raise StopIteration
        if self.fault == "memory":
            bytearray(2**60)
        time.sleep(self.fault)
