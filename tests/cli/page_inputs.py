"""Small fixtures for the files and variables that the docs name."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.venice import Cache, Candidates, fit, label
from hdc_venice.weights import fingerprint
from tests.support import ROOT, write_lines

EXAMPLE_DIRECTORY = ROOT / "hdc_venice/deploy/examples"
# Few images are used, as each costs a pass through the pretrained model's image encoder.
TRAIN_IMAGE_COUNT = 12
SCENE_SIZE = 128
BOXES = {1: (10, 20, 40, 50), 2: (70, 60, 45, 30)}  # x, y, width and height by label value


def write_model_files(trained_run_directory):
    for name in ("output/demo", "output/other"):
        shutil.copytree(trained_run_directory, name)
    for name in ("model_final.pth", "venice_final.pth", "inference/test/predictions.jsonl"):
        shutil.copy(trained_run_directory / name, ".")


def write_media_files(synthetic_directory):
    shutil.copy(EXAMPLE_DIRECTORY / "cats.jpg", "photo.jpg")
    shutil.copytree(synthetic_directory / "test", "photos")
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 5, (32, 32))
    video.write(np.zeros((32, 32, 3), np.uint8))
    video.release()


def write_datasets(synthetic_directory):
    shutil.copytree(synthetic_directory, ".", dirs_exist_ok=True)
    dataset = load_dataset(Path("train.jsonl").rename("held_out.jsonl").resolve())
    train_images = dataset.images[:TRAIN_IMAGE_COUNT]
    write_jsonl(Path("train.jsonl"), (x for x in dataset if x.image in train_images))


def write_coco_file(synthetic_directory, image_count=TRAIN_IMAGE_COUNT):
    shutil.copytree(synthetic_directory / "train", "images")
    images = [
        {"id": index, "file_name": f"{index}.png", "height": SCENE_SIZE, "width": SCENE_SIZE}
        for index in range(image_count)
    ]
    annotations = [
        {
            "id": len(BOXES) * image["id"] + value,
            "image_id": image["id"],
            "category_id": 1,
            "bbox": [x, y, width, height],
            "segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]],
        }
        for image in images
        for value, (x, y, width, height) in BOXES.items()
    ]
    categories = [{"id": 1, "name": "tile"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    Path("instances.json").write_text(json.dumps(content))


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_label_images():
    """Write the layouts of `data from-labels`. labels/ and masks/ annotate images/."""
    label_map = np.zeros((SCENE_SIZE, SCENE_SIZE), np.uint8)
    for value, (x, y, width, height) in BOXES.items():
        label_map[y : y + height, x : x + width] = value
    for image_path in Path("images").iterdir():
        save_image(f"labels/{image_path.name}", label_map)
        save_image(f"masks/{image_path.stem}_mask.png", np.uint8(255) * (label_map == 1))
    save_image("JPEGImages/480p/clip/0.jpg", np.asarray(Image.open("images/0.png")))
    for directory in ("SegmentationClass", "SegmentationObject", "Annotations"):
        save_image(f"{directory}/480p/clip/0.png", label_map)
    Path("davis_semantics.json").write_text(json.dumps({"clip": {"1": "dog", "2": "cat"}}))


def write_record_files():
    """Write what the JSON blocks refer to: a record's files, and a prediction's dataset."""
    pixels = np.asarray(Image.open("test/0.png"))
    save_image("img/1.jpg", pixels)
    save_image("masks/1b.png", np.uint8(255) * np.tri(SCENE_SIZE, dtype=bool))
    save_image("img/small.png", pixels[:4, :5])
    target = {"bbox": [1, 1, 2, 2], "category": "cup"}
    record = {"id": "a1", "image": "img/small.png", "expression": "cup", "targets": [target]}
    write_lines(Path("a1.jsonl"), [record])


class Mask2FormerStub(torch.nn.Module):
    """Has one query for each channel of the input image, whose mask logits are that channel."""

    def __init__(self):
        super().__init__()
        self.sem_seg_head = torch.nn.Identity()

    def forward(self, batched_inputs):
        masks = torch.stack([x["image"] for x in batched_inputs])
        self.sem_seg_head({"pred_masks": masks, "pred_logits": torch.zeros(*masks.shape[:2], 2)})
        return [{} for _ in batched_inputs]


def build_example_variables():
    """Return the variables of the blocks marked "In your own code".

    It also fits a Venice re-ranker for the stub model, and writes it to venice_final.pth.
    """
    model = Mask2FormerStub()
    images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    inputs = [{"image": image, "file_name": f"{index}.jpg"} for index, image in enumerate(images)]
    true_masks = images[:, 0] > 0
    samples = label(Candidates(images, torch.zeros(4, 3)), true_masks, range(4))
    fit(Cache([samples], fingerprint(model))).save("venice_final.pth")
    return {"model": model, "held_out_batches": [(inputs, true_masks)]}


def prepare_page(page_name, trained_run_directory, synthetic_directory):
    """Write a page's input files to the working directory, and return its Python variables."""
    write_media_files(synthetic_directory)
    if page_name == "README.md":  # It starts from a COCO file, and writes its own datasets.
        write_coco_file(synthetic_directory)
        return {}
    write_model_files(trained_run_directory)
    write_datasets(synthetic_directory)
    write_coco_file(synthetic_directory, image_count=4)
    write_record_files()
    if page_name == "docs/extending.md":
        shutil.copytree(ROOT / "examples", "examples")
    if page_name == "docs/data.md":
        write_label_images()
    return build_example_variables() if page_name == "docs/plugging-in.md" else {}
