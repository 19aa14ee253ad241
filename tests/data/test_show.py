"""`data show`."""

import re
from collections import Counter

from hdc_venice.data.formats.jsonl import write_jsonl


def test_show_replaces_only_its_own_page(cli, synthetic_directory, tmp_path):
    command = "data", "show", synthetic_directory / "test.jsonl", "--samples", 1, "--output"
    assert [cli(*command, tmp_path / "own.html").status for _ in range(2)] == [0, 0]
    page = tmp_path / "index.html"
    page.write_text("<p>mine")
    assert cli(*command, page).is_input_error("already exists")
    assert page.read_text() == "<p>mine"


def test_show_counts_every_sample_and_escapes_expressions(cli, synthetic_records, tmp_path):
    source = tmp_path / "own.jsonl"
    write_jsonl(source, (record._replace(expression="<b>x") for record in synthetic_records))
    assert cli("data", "show", source, "--output", tmp_path / "a.html", "--samples", 7).status == 0
    page = (tmp_path / "a.html").read_text()
    counts = {name: int(text) for name, text in re.findall(r"<th>([\w ]+)</th><td>(\d+)<", page)}
    targets = Counter(target.category for record in synthetic_records for target in record.targets)
    assert targets.items() < counts.items()
    assert counts["none"] == sum(not record.targets for record in synthetic_records)
    assert counts["small"] + counts["medium"] + counts["large"] == targets.total()
    assert page.count("&lt;b&gt;x") == 7
    assert re.findall(r'src="(.{5})', page) == ["data:"] * 7
