"""`data split`."""

import shutil
from collections import Counter

import pytest
from PIL import Image

from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from tests.data.cameras import make_fixed_camera_entries, make_video_entries
from tests.support import write_lines

SPLIT_NAMES = ("train", "val", "test")


def select_one_per_image(records, image_count):
    return list({record.image: record for record in records}.values())[:image_count]


@pytest.fixture
def split_records(cli, tmp_path):
    """Run `data split` on records, and return the split of each record id."""

    def run_split(records, *options):
        source = tmp_path / "all.jsonl"
        write_jsonl(source, records)
        counts = cli("data", "split", source, "--output", tmp_path / "splits", *options).json()
        paths = {
            name: tmp_path / f"splits/{name}.jsonl"
            for name in SPLIT_NAMES
            if counts[name]["samples"]
        }
        return {record.id: split for split, path in paths.items() for record in load_dataset(path)}

    return run_split


def test_split_keeps_each_image_in_its_split_when_others_are_added(
    split_records, synthetic_records
):
    half_splits = split_records(synthetic_records[len(synthetic_records) // 2 :])
    all_splits = split_records(synthetic_records[::-1])
    assert half_splits.items() < all_splits.items()
    assert len(all_splits) == len(synthetic_records)
    image_counts = Counter(
        split
        for _, split in {(record.image, all_splits[record.id]) for record in synthetic_records}
    )
    assert image_counts.total() == 90
    assert 3 < image_counts["val"] < 18
    assert 3 < image_counts["test"] < 18


def test_split_keeps_copies_with_their_original(split_records, synthetic_records, tmp_path):
    originals = [
        record._replace(targets=()) for record in select_one_per_image(synthetic_records, 20)
    ]
    copies = []
    for index, record in enumerate(originals):
        shutil.copy(record.image, tmp_path / f"{index}.png")
        Image.open(record.image).save(tmp_path / f"{index}.bmp")
        Image.open(record.image).resize((300, 200)).save(tmp_path / f"{index}.jpg", quality=85)
        for suffix in ("png", "bmp", "jpg"):
            copies.append(
                record._replace(
                    id=f"{record.id} {suffix}", image=str(tmp_path / f"{index}.{suffix}")
                )
            )
    fraction_options = "--val", 0.3, "--test", 0.3
    original_splits = split_records(originals, *fraction_options)
    splits = split_records(originals + copies, *fraction_options)
    assert all(split == original_splits[name.split()[0]] for name, split in splits.items())


@pytest.fixture
def split_entries(cli, tmp_path):
    def run_split(entries, *options):
        source = write_lines(tmp_path / "all.jsonl", entries)
        return cli("data", "split", source, "--output", tmp_path / "splits", *options)

    return run_split


def count_images(result):
    return [result.json()[name]["images"] for name in SPLIT_NAMES]


def test_split_separates_fixed_camera_images(split_entries, tmp_path):
    entries = make_fixed_camera_entries(tmp_path / "camera", 100)
    train, val, test = count_images(split_entries(entries, "--val", 0.3, "--test", 0.3))
    assert 25 < train < 55
    assert 15 < val < 45
    assert 15 < test < 45


@pytest.mark.parametrize("is_panning", [False, True])
def test_split_keeps_video_frames_together(split_entries, tmp_path, is_panning):
    entries = make_video_entries(tmp_path / "frames", 8, is_panning=is_panning)
    result = split_entries(entries[::2] + entries[1::2], "--val", 0.3, "--test", 0.3)
    assert sum(count_images(result)) == 40
    splits = (load_dataset(tmp_path / f"splits/{name}.jsonl") for name in SPLIT_NAMES)
    assert sum(len({record.expression for record in split}) for split in splits) == 8


def test_split_rejects_an_empty_split(split_entries, tmp_path):
    result = split_entries(make_video_entries(tmp_path / "frames", 1), "--val", 0)
    assert result.is_input_error("test would be empty", "5 images form 1")
    assert not (tmp_path / "splits").exists()


def test_split_fills_each_split_of_a_small_dataset(split_entries, tmp_path):
    entries = make_video_entries(tmp_path / "frames", 3)
    assert count_images(split_entries(entries, "--val", 0.01, "--test", 0.01)) == [5, 5, 5]


def test_split_by_folder_distinguishes_equally_named_directories(
    split_records, synthetic_records, tmp_path
):
    moved_records = []
    for index, record in enumerate(select_one_per_image(synthetic_records, 40)):
        directory = tmp_path / f"sequence{index // 2}/img1"
        directory.mkdir(parents=True, exist_ok=True)
        moved_records.append(
            record._replace(id=index, image=str(shutil.copy(record.image, directory)))
        )
    splits = split_records(moved_records, "--by-folder", "--val", 0.3, "--test", 0.3)
    assert all(splits[index] == splits[index + 1] for index in range(0, 40, 2))
    written = (load_dataset(tmp_path / f"splits/{name}.jsonl") for name in SPLIT_NAMES)
    assert len({record.split_group for split in written for record in split}) == 20


def test_split_writes_existing_paths_from_a_symlinked_directory(cli, tmp_path):
    entries = make_fixed_camera_entries(tmp_path / "store/images", 10)
    (tmp_path / "store/labels").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "store/labels")
    entries = [entry | {"image": f"../images/{index}.jpg"} for index, entry in enumerate(entries)]
    source = write_lines(tmp_path / "link/all.jsonl", entries)
    for _ in range(2):
        assert cli("data", "split", source, "--output", tmp_path / "splits").status == 0
    assert cli("data", "check", tmp_path / "splits/train.jsonl").json()["faults"] == 0


def test_split_does_not_overwrite_other_data(cli, synthetic_records, tmp_path):
    source = tmp_path / "train.jsonl"
    write_jsonl(source, synthetic_records[:40])
    assert cli("data", "split", source, "--output", tmp_path).is_input_error(
        "train.jsonl would be lost"
    )
    other_path = tmp_path / "other.jsonl"
    write_jsonl(other_path, synthetic_records[20:60])
    assert cli("data", "split", other_path, "--output", tmp_path).is_input_error(
        "train.jsonl would be lost"
    )
    assert len(load_dataset(source)) == 40
    assert not (tmp_path / "val.jsonl").exists()


def test_split_rejects_a_fraction_above_one(cli, synthetic_directory, tmp_path):
    result = cli(
        "data", "split", synthetic_directory / "test.jsonl", "--output", tmp_path, "--val", 10
    )
    assert result.is_input_error("must be fractions")
    assert not (tmp_path / "val.jsonl").exists()
