"""Tables in the papers' layout, with each benchmark's own metric names."""

import csv

import pytest

from hdc_venice.report import tables
from hdc_venice.report.tables import ColumnGroup
from hdc_venice.utils.errors import InputError

GREFCOCO = {"samples": 9, "gIoU": 60.0, "cIoU": 50.0, "N-acc": 40.0, "T-acc": 90.0, "C-acc": None}
REFCOCO = {"samples": 9, "gIoU": 70.0, "cIoU": 65.0, "N-acc": None, "mIoU": 70.0, "oIoU": 65.0}
REFZOM = REFCOCO | {"Acc": 80.0}
RREFCOCO = GREFCOCO | {"mIoU": 1.0, "mRR": 2.0, "rIoU": 3.0}


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        (GREFCOCO, ["gIoU", "cIoU", "N-acc", "T-acc"]),
        (GREFCOCO | {"N-acc": None}, ["gIoU", "cIoU"]),
        (REFCOCO, ["oIoU", "mIoU"]),
        (REFZOM, ["oIoU", "mIoU", "Acc"]),
        (RREFCOCO, ["mIoU", "mRR", "rIoU"]),
    ],
)
def test_paper_table_has_the_metrics_of_each_benchmark(metrics, expected):
    assert tables.build_paper_table({("a",): {"x": metrics}}, ["run"]).header == ["run", *expected]


def test_paper_table_has_a_column_group_for_each_split():
    rows = {
        ("a",): {"mine": REFCOCO, "hdc_refcoco+_testA": REFCOCO, "hdc_refcoco+_val": REFZOM},
        ("b",): {"hdc_refcoco+_testA": REFCOCO | {"oIoU": 1.0}},
    }
    table = tables.build_paper_table(rows, ["run"])
    assert table.groups == [
        ColumnGroup("RefCOCO+ val", 3),
        ColumnGroup("RefCOCO+ testA", 2),
        ColumnGroup("mine", 2),
    ]
    assert table.rows[1] == ["b", "n/a", "n/a", "n/a", "1.00", "70.00", "n/a", "n/a"]
    assert table.flat_header[3:5] == ["RefCOCO+ val Acc", "RefCOCO+ testA oIoU"]


def test_latex_groups_span_their_columns_and_are_escaped():
    rows = {("a",): {"hdc_grefcoco_val": GREFCOCO, "50%_&": REFCOCO}}
    lines = tables.build_paper_table(rows, ["run"]).to_latex().splitlines()
    assert lines[1:5] == [
        r"\begin{tabular}{lrrrrrr}",
        r"\toprule",
        r" & \multicolumn{4}{c}{gRefCOCO val} & \multicolumn{2}{c}{50\%\_\&} \\",
        r"\cmidrule(lr){2-5} \cmidrule(lr){6-7}",
    ]


def test_combined_table_keeps_refcoco_names_beside_grefcoco():
    table = tables.build_combined_table({("g",): GREFCOCO, ("r",): REFCOCO}, ["dataset"])
    grefcoco_row, refcoco_row = csv.DictReader(table.to_csv().splitlines())
    assert (grefcoco_row["gIoU"], grefcoco_row["mIoU"]) == ("60.00", "n/a")
    assert (refcoco_row["gIoU"], refcoco_row["mIoU"]) == ("n/a", "70.00")


def test_table_files_replace_the_latex_of_an_earlier_release(tmp_path):
    path = tmp_path / "table.tex"
    path.write_text("\\begin{tabular}{lr}\n\\toprule\n dataset & samples \\\\\n")
    tables.require_replaceable_table(tmp_path / "table", ["dataset"])
    path.write_text("\\begin{tabular}{lr}\n\\toprule\n & \\multicolumn{1}{c}{val} \\\\\n")
    with pytest.raises(InputError, match="already exists"):
        tables.require_replaceable_table(tmp_path / "table", ["dataset"])
