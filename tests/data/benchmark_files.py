"""Tiny benchmarks in RefCOCO's layout."""

import json
import pickle

from PIL import Image


def make_square(x, y, size):
    return [x, y, x + size, y, x + size, y + size, x, y + size]


def make_ref(ref_id, ann_id, *sentences, split="val", image_id=1, **extra_fields):
    """Return a ref, RefCOCO's entry that links annotation ids to the sentences about them."""
    sentence_entries = [
        {"raw": sentence, "sent": "not this one"} if isinstance(sentence, str) else sentence
        for sentence in sentences
    ]
    entry = {"ref_id": ref_id, "ann_id": ann_id, "image_id": image_id, "split": split}
    return entry | {"file_name": "a_16.jpg", "sentences": sentence_entries} | extra_fields


INSTANCES = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "height": 40, "width": 60},
        {"id": 2, "file_name": "b_2.jpg", "height": 40, "width": 60},
    ],
    "annotations": [
        {
            "id": 1,
            "image_id": 1,
            "category_id": 18,
            "iscrowd": 0,
            "segmentation": [make_square(0, 0, 10)],
        },
        # Two polygons that overlap in 5 x 10 pixels.
        {
            "id": 2,
            "image_id": 1,
            "category_id": 1,
            "iscrowd": 0,
            "segmentation": [make_square(20, 0, 10), make_square(25, 0, 10)],
        },
        {
            "id": 900100000001,
            "image_id": 1,
            "category_id": 1,
            "iscrowd": 1,
            "segmentation": {"size": [40, 60], "counts": [2360, 40]},
        },
        {
            "id": 4,
            "image_id": 2,
            "category_id": 18,
            "iscrowd": 0,
            "segmentation": [make_square(0, 0, 20)],
        },
    ],
    "categories": [
        {"id": 1, "name": "person", "supercategory": "person"},
        {"id": 18, "name": "dog", "supercategory": "animal"},
    ],
}


class BenchmarkWriter:
    def __init__(self, root):
        self.root = root

    def write_benchmark(self, directory, refs_file_name, refs, image_directory="images/train2014"):
        for subdirectory in (directory, image_directory):
            (self.root / subdirectory).mkdir(parents=True, exist_ok=True)
        for image in INSTANCES["images"]:
            Image.new("RGB", (60, 40), (image["id"] * 99, 0, 0)).save(
                self.root / image_directory / image["file_name"]
            )
        (self.root / directory / "instances.json").write_text(json.dumps(INSTANCES))
        if not isinstance(refs, bytes):
            refs = (
                json.dumps(refs).encode()
                if refs_file_name.endswith(".json")
                else pickle.dumps(refs, 2)
            )
        (self.root / directory / refs_file_name).write_bytes(refs)
