"""Generated images of a fixed camera, and frames of videos."""

import numpy as np
from PIL import Image, ImageDraw

FRAMES_PER_VIDEO = 5


def make_background(seed):
    cells = np.random.default_rng(seed).integers(60, 160, (12, 16, 3), np.uint8)
    return Image.fromarray(cells).resize((400, 300), Image.Resampling.BICUBIC)


def make_entry(image, path, box, expression):
    """Draw the square `box` (left, top, size) on `image`, save it, and return its JSONL entry."""
    left, top, size = box
    ImageDraw.Draw(image).rectangle([left, top, left + size, top + size], "red")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    targets = [{"bbox": [left, top, size, size]}]
    return {"image": str(path), "expression": expression, "targets": targets}


def make_fixed_camera_entries(directory, image_count):
    """One background, with a small object at another position in each image."""
    background = make_background(0)
    boxes = ((10 + 37 * (index % 10), 10 + 28 * (index // 10), 8) for index in range(image_count))
    return [
        make_entry(background.copy(), directory / f"{index}.jpg", box, "the square")
        for index, box in enumerate(boxes)
    ]


def make_video_entries(directory, video_count, *, is_panning=False):
    """Videos of a moving object, all in one directory. Each has its own expression."""
    entries = []
    for video_index in range(video_count):
        for frame_index in range(FRAMES_PER_VIDEO):
            shift = 8 * frame_index if is_panning else 0
            image = make_background(video_index).crop((shift, 0, shift + 320, 240))
            path = directory / f"{len(entries)}.jpg"
            box = 50 + 4 * frame_index, 80, 40
            entries.append(make_entry(image, path, box, "the square" + " red" * video_index))
    return entries
