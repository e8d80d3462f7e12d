import io
import json

import numpy as np

from psenet.configs.schema import Source
from psenet.datasets.records import Instance
from psenet.datasets.sources import open_source
from psenet.datasets.sources.index import MIN_CACHED_BYTES, IndexWriter, LabelIndex, Labels
from tests.label_files import write_image


def plain(labels):
    words = [(word.polygon.tolist(), word.ignore, word.text, word.line) for word in labels.instances]
    return labels._replace(instances=words)


def index_of(images):
    writer = IndexWriter(stream := io.BytesIO())
    for labels in images:
        writer.add(labels)
    writer.finish({})
    return LabelIndex(stream.getvalue())


def test_any_words_come_back_as_they_went_in():
    rng = np.random.default_rng(0)

    def word(line):
        polygon = rng.normal(0, 500, (rng.integers(1, 15), 2)).astype(np.float32)
        return Instance(polygon, rng.random() < 0.5, "字a"[: rng.integers(3)], line or None)

    images = [Labels(f"{n}.jpg", [word(line) for line in range(rng.integers(4))], "a.txt", n + 1) for n in range(100)]
    assert list(map(plain, index_of(images))) == list(map(plain, images))


def test_changing_a_record_leaves_the_index_alone():
    index = index_of([Labels("a.jpg", [Instance(np.ones((4, 2), np.float32))])])
    index[0].instances[0].polygon[:] = 0
    assert index[0].instances[0].polygon.all()


def test_a_large_index_is_cached_until_the_labels_or_the_images_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_image(tmp_path / "set/a.jpg")
    labels = tmp_path / "set/Label.txt"

    def label(x):
        words = [{"points": [[x, 2], [9, 2], [9, 9]], "transcription": "a" * MIN_CACHED_BYTES}]
        labels.write_text(f"a.png\t{json.dumps(words)}")

    def opened():
        entry = open_source(Source(type="TextDataset", path=str(labels)), "data.train").entry(0)
        [cached] = (tmp_path / "cache").rglob("*.index")
        return entry.name, entry.instances[0].polygon[0, 0], cached.stat().st_mtime_ns

    label(1)
    assert opened() == opened()
    label(2)
    assert opened()[:2] == ("a.jpg", 2)
    write_image(tmp_path / "set/a.png")
    assert opened()[:2] == ("a.png", 2)
