"""`data from-labels`, which generates referring expressions from label images."""

import json

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import load_dataset, masks

# PASCAL VOC's class ids: two dogs (12), a cat (8) and an ignored row (255).
CLASS_MAP = np.zeros((40, 60), np.uint8)
CLASS_MAP[5:15, 5:15] = CLASS_MAP[5:15, 40:50] = 12
CLASS_MAP[25:35, 5:50] = 8
CLASS_MAP[20, :] = 255
PALETTE = (
    np.random.default_rng(0).integers(1, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]
)


def save_label_image(path, values, encoding="palette"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(
        {
            "palette": values,
            "gray": values,
            "16-bit": values.astype(np.uint16),
            "gray as color": np.dstack([values] * 3),
            "color": PALETTE[values].astype(np.uint8),
        }[encoding]
    )
    if encoding == "palette":
        image.putpalette(PALETTE.astype(np.uint8).tobytes())
    image.save(path)


@pytest.fixture
def run_from_labels(cli, tmp_path):
    """Run `from-labels`, and return the records by expression, or the result if it fails."""

    def run_command(values, *options, encoding="palette", name="clip/a", suffix=""):
        (tmp_path / "images/clip").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60, 40)).save(tmp_path / f"images/{name}.jpg")
        save_label_image(tmp_path / f"labels/{name}{suffix}.png", values, encoding)
        output_path = tmp_path / "out.jsonl"
        output_path.unlink(missing_ok=True)
        result = cli(
            "data", "from-labels", tmp_path / "images", tmp_path / "labels", output_path, *options
        )
        if result.status:
            return result
        assert cli("data", "check", output_path).status == 0
        return {record.expression: record for record in load_dataset(output_path)}

    return run_command


def draw_mask(targets):
    return masks.decode(masks.draw(targets, (40, 60)))


@pytest.mark.parametrize("encoding", ["palette", "gray", "16-bit", "gray as color", "color"])
def test_from_labels_refers_to_a_class_only_as_a_whole(run_from_labels, encoding):
    names = {12: "dog", 8: "cat", 3: "bird", 255: "ignore"}
    keys = [",".join(map(str, PALETTE[value])) if encoding == "color" else value for value in names]
    records = run_from_labels(
        CLASS_MAP, "--names", *map("{}={}".format, keys, names.values()), encoding=encoding
    )
    single_category_expressions = {
        f"{determiner} {name}" for determiner in ("the", "every") for name in ("dog", "cat", "bird")
    }
    (joined_expression,) = records.keys() - single_category_expressions
    np.testing.assert_array_equal(
        draw_mask(records[joined_expression].targets), np.isin(CLASS_MAP, (8, 12))
    )
    np.testing.assert_array_equal(draw_mask(records["every dog"].targets), CLASS_MAP == 12)
    np.testing.assert_array_equal(draw_mask(records["the cat"].ignore), CLASS_MAP == 255)
    assert records["the bird"].targets == ()
    assert records["the bird"].image_categories == ("cat", "dog")


def test_from_labels_merges_values_with_equivalent_names(run_from_labels):
    records = run_from_labels(CLASS_MAP, "--names", "8=Pet_cat", "12=pet cat", "255=ignore")
    np.testing.assert_array_equal(
        draw_mask(records["the pet cat"].targets), np.isin(CLASS_MAP, (8, 12))
    )


def test_from_labels_refers_to_each_voc_instance(run_from_labels, tmp_path):
    instance_ids = np.where(CLASS_MAP == 12, 1 + (np.arange(60) > 30), CLASS_MAP).astype(np.uint8)
    save_label_image(tmp_path / "objects/clip/a.png", instance_ids)
    records = run_from_labels(CLASS_MAP, "--names", "voc", "--objects", tmp_path / "objects")
    np.testing.assert_array_equal(
        draw_mask(records["the rightmost dog"].targets), instance_ids == 2
    )
    assert len(records["every dog"].targets) == 2
    assert len(records["the cat"].targets) == 1


def test_from_labels_reads_davis_names_per_directory(run_from_labels, tmp_path):
    instance_ids = np.select(
        [CLASS_MAP == 12, CLASS_MAP == 8], [1 + (np.arange(60) > 30), 3]
    ).astype(np.uint8)
    tables = {"clip": {"1": "dog", "2": "dog", "3": "cat"}, "other": {"1": "bird"}}
    names_path = tmp_path / "davis_semantics.json"
    names_path.write_text(json.dumps(tables))
    records = run_from_labels(instance_ids, "--names", names_path)
    np.testing.assert_array_equal(draw_mask(records["the leftmost dog"].targets), instance_ids == 1)
    assert "bird" not in str(list(records))
    assert records["the cat"].image_categories is None
    assert len(run_from_labels(instance_ids, "--names", "cell")["every cell"].targets) == 3


def test_from_labels_reads_binary_masks_with_a_single_name(run_from_labels):
    mask = np.uint8(255) * (CLASS_MAP == 8)
    options = ("--names", "polyp", "--suffix", "_mask")
    label_options = {"encoding": "gray", "suffix": "_mask"}
    assert run_from_labels(mask, "--names", "polyp", **label_options).is_input_error("--suffix")
    records = run_from_labels(mask, *options, **label_options)
    np.testing.assert_array_equal(draw_mask(records["the polyp"].targets), mask > 0)
    assert not records["the polyp"].ignore
    assert (
        run_from_labels(0 * mask, *options, name="clip/b", **label_options)["the polyp"].targets
        == ()
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeff_background_\r\nroad\r\ncar\r\n"),
        ("names.txt", "1=road\n2 = car"),
        ("names.json", '["background", "road", "car"]'),
        ("names.json", '{"1": "road", "2": "car"}'),
        ("labelmap.txt", "# label:color_rgb:parts:actions\ncar:{},{},{}::\n".format(*PALETTE[2])),
    ],
)
def test_from_labels_reads_each_format_of_names_file(run_from_labels, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    records = run_from_labels(np.uint8(2) * (CLASS_MAP == 8), "--names", tmp_path / name)
    np.testing.assert_array_equal(draw_mask(records["the car"].targets), CLASS_MAP == 8)


def test_from_labels_rejects_a_name_list_without_background(run_from_labels, tmp_path):
    names_path = tmp_path / "names.txt"
    names_path.write_text("cat\ndog\n")
    assert run_from_labels(CLASS_MAP, "--names", names_path).is_input_error("from 0 or from 1")


@pytest.mark.parametrize(
    ("names", "expected_words"),
    [
        (["cat", "dog"], ["which value"]),
        (["8=cat"], ["a.png", "lacks its values 12"]),
        (["8=cat", "8=dog"], ["both cat and dog"]),
    ],
)
def test_from_labels_rejects_incomplete_or_conflicting_names(
    run_from_labels, names, expected_words
):
    assert run_from_labels(CLASS_MAP, "--names", *names).is_input_error(*expected_words)


def test_from_labels_rejects_a_label_image_of_another_size(run_from_labels):
    assert run_from_labels(CLASS_MAP[:30], "--names", "voc").is_input_error("30 high")


CAT = (CLASS_MAP == 8).astype(np.uint8)
DOG = (CLASS_MAP == 12).astype(np.uint8)


def assert_mask_equal(targets, expected):
    np.testing.assert_array_equal(draw_mask(targets), expected > 0)


@pytest.mark.parametrize("names", [["1=polyp", "255=polyp"], ["polyp"]])
def test_from_labels_mixed_binary_masks_need_a_name_for_255(run_from_labels, names):
    run_from_labels(CAT, "--names", "1=polyp", encoding="gray")
    second_image_options = {"encoding": "gray", "name": "clip/b"}
    assert run_from_labels(255 * DOG, "--names", "1=polyp", **second_image_options).is_input_error(
        "b.png", "255=ignore"
    )
    assert_mask_equal(
        run_from_labels(255 * DOG, "--names", *names, **second_image_options)["the polyp"].targets,
        DOG,
    )


@pytest.mark.parametrize("name", ["1=polyp", "polyp"])
def test_from_labels_ignores_255_only_if_named_so(run_from_labels, name):
    labels = CAT + 255 * DOG
    assert run_from_labels(labels, "--names", name, encoding="gray").is_input_error(
        "lacks its values 255"
    )
    record = run_from_labels(labels, "--names", name, "255=ignore", encoding="gray")["the polyp"]
    assert_mask_equal(record.targets, CAT)
    assert_mask_equal(record.ignore, DOG)


@pytest.mark.parametrize(
    ("labels", "pairs", "unnamed_values"),
    [(1 + CAT + 2 * DOG, [], "1, 2, 3"), (255 * CAT + 128 * DOG, ["255=pet"], "128")],
)
def test_from_labels_single_name_rejects_trimaps(run_from_labels, labels, pairs, unnamed_values):
    result = run_from_labels(labels, "--names", "pet", *pairs, encoding="gray")
    assert result.is_input_error(f"lacks its values {unnamed_values}.")


@pytest.mark.parametrize(
    "name", ["void", "Unlabeled", "__unlabelled__", "BG", "don't care", "ignore."]
)
def test_from_labels_rejects_ambiguous_names(run_from_labels, name):
    assert run_from_labels(CAT, "--names", f"1={name}").is_input_error(
        "1=ignore", "1=background", "1=class:"
    )


@pytest.mark.parametrize("name", ["void", "background"])
def test_from_labels_class_prefix_overrides_a_file(run_from_labels, tmp_path, name):
    names_path = tmp_path / "names.txt"
    names_path.write_text(f"_background_\n{name}\n__ignore__\n")
    record = run_from_labels(CAT + 2 * DOG, "--names", names_path, f"1=class:{name}")[f"the {name}"]
    assert_mask_equal(record.targets, CAT)
    assert_mask_equal(record.ignore, DOG)


def test_from_labels_objects_keeps_categories_without_object_ids(run_from_labels, tmp_path):
    save_label_image(tmp_path / "objects/clip/a.png", DOG)
    records = run_from_labels(CLASS_MAP, "--names", "voc", "--objects", tmp_path / "objects")
    assert_mask_equal(records["every cat"].targets, CAT)


@pytest.fixture
def run_on_label_image(cli, tmp_path):
    def run_command(image, *names):
        save_label_image(tmp_path / "images/a.png", CAT, "gray")
        (tmp_path / "labels").mkdir(exist_ok=True)
        image.save(tmp_path / "labels/a.png")
        paths = [tmp_path / name for name in ("images", "labels", "out.jsonl")]
        return cli("data", "from-labels", *paths, "--names", *names)

    return run_command


def test_from_labels_rejects_unnamed_index_0_that_is_not_black(run_on_label_image):
    image = Image.fromarray(1 - CAT)
    image.putpalette([255, 255, 255, 0, 0, 0])
    assert run_on_label_image(image, "1=cat").is_input_error("lacks its values 0")


def test_from_labels_distinguishes_black_from_transparent(run_on_label_image, tmp_path):
    image = Image.fromarray(np.dstack([7 * DOG, 255 * (CAT + DOG)]))
    assert run_on_label_image(image, "7=dog").is_input_error("lacks its values 0")
    assert run_on_label_image(image, "7=dog", "0=cat").status == 0
    records = {record.expression: record for record in load_dataset(tmp_path / "out.jsonl")}
    assert_mask_equal(records["the cat"].targets, CAT)
