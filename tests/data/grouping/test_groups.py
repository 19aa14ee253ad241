from PIL import Image

from hdc_venice.data.grouping.groups import group_images
from tests.data.cameras import make_fixed_camera_entries
from tests.support import get_sample_directory


def test_group_images_links_real_images_only_to_their_resized_copies(tmp_path):
    paths = sorted(map(str, (get_sample_directory("real") / "aerial/images").iterdir()))[:30]
    for index, path in enumerate(paths[:30]):
        image = Image.open(path)
        image.thumbnail((256, 256))
        copy_path = tmp_path / f"{index}.jpg"
        image.save(copy_path, quality=70)
        paths.append(str(copy_path))
    assert group_images(paths) == [*range(30)] * 2


def test_group_images_compares_a_bounded_number_of_pairs(tmp_path, monkeypatch):
    paths = [entry["image"] for entry in make_fixed_camera_entries(tmp_path, 100)]
    calls = []
    for name in ("is_copy", "is_neighboring_frame"):
        monkeypatch.setattr(f"hdc_venice.data.grouping.groups.{name}", lambda *_: calls.append(1))
    group_images(paths)
    assert 100 < len(calls) < 10 * len(paths)


def test_group_images_finds_copies_across_tree_leaves(synthetic_records, tmp_path, monkeypatch):
    monkeypatch.setattr("hdc_venice.data.grouping.neighbors.MAX_LEAF_SIZE", 16)
    paths = list(dict.fromkeys(record.image for record in synthetic_records))[:40]
    for index in range(40):
        copy_path = tmp_path / f"copy{7 * index % 40}.jpg"
        Image.open(paths[index]).save(copy_path, quality=80)
        paths.append(str(copy_path))
    assert group_images(paths) == [*range(40)] * 2
