"""The medical benchmarks MS-CXR and M3D-RefSeg-2D, whose targets are boxes in a CSV file."""

import pytest
from PIL import Image

from hdc_venice.data import load_dataset, masks

HEADER = "dicom_id,category_name,label_text,path,x,y,w,h,image_width,image_height,split"
ROWS = [
    'd1,Edema,"hazy, both sides",files/1.png,0,0,20,20,200,100,test',
    "d1,Pneumonia,left base,files/1.png,100,0,40,10,200,100,train",
    'd1,Edema,"hazy, both sides",files/1.png,100,50,20,40,200,100,test',
]
PLAIN_TEXT = "\n".join([HEADER, *ROWS])


@pytest.fixture
def mscxr_csv_path(benchmark_writer):
    directory = benchmark_writer.root / "ms-cxr" / "files"
    directory.mkdir(parents=True)
    Image.new("L", (100, 50)).save(directory / "1.png")  # Half of the declared size.
    return directory.parent / "MS_CXR_Local_Alignment_v1.1.0.csv"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TEXT,
        PLAIN_TEXT.replace("both sides", "both\u00a0 sides", 1),
        "\ufeff" + PLAIN_TEXT.replace("\n", "\r\n\r\n") + "\r\n,,,,,,,,,,\r\n",
        "Exported boxes\n"
        + PLAIN_TEXT.replace(",", ";").replace("hazy;", "hazy,").replace(";20;20;", ";20,0;20,0;"),
        PLAIN_TEXT.replace(",", "\t")
        .replace("hazy\t", "hazy,")
        .replace("files/", "files\\")
        .replace("split", " Split "),
    ],
)
def test_read_boxes_groups_and_scales_rows_in_every_csv_dialect(mscxr_csv_path, text):
    mscxr_csv_path.write_bytes(text.encode())
    (record,) = load_dataset("hdc_mscxr_test")
    assert record.id == "0:0"
    assert record.expression == "hazy, both sides"
    assert record.count_categories() == {"Edema": 2}
    assert masks.compute_area(masks.draw(record.targets, record.size)) == 100 + 200
    assert [record.id for record in load_dataset("hdc_mscxr_all")] == ["0:0", "1:0"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",0,0,20,", ',0,0,"1,020",', "line 2: `w` is '1,020'"),
        (
            '"hazy, both sides",files/1.png,100',
            "hazy, both,files/1.png,100",
            "line 4: has 12 cells",
        ),
        (",train", ",tarin", "line 3: `split`"),
        ("label_text", "text", "no header row has the columns"),
    ],
)
def test_read_boxes_rejects_invalid_rows(mscxr_csv_path, cli, old, new, cause):
    mscxr_csv_path.write_text(PLAIN_TEXT.replace(old, new))
    assert cli("data", "check", "hdc_mscxr_test").is_input_error(cause)


def test_read_boxes_rasterizes_m3d_boxes_as_masks(benchmark_writer):
    directory = benchmark_writer.root / "M3D-RefSeg-2D"
    directory.mkdir()
    Image.new("L", (30, 20)).save(directory / "s.png")
    (directory / "m3d_2d_val.csv").write_text(
        "image_path,text,x,y,w,h,image_height,image_width\ns.png,a cyst,2,3,4,5,20,30"
    )
    (record,) = load_dataset("hdc_m3d_val")
    mask = masks.decode(masks.draw(record.targets, record.size))
    assert mask[3:8, 2:6].all()
    assert mask.sum() == 20
