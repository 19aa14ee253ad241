"""Writing plots as PNG and PDF files, for the commands `report` and `venice analyze`."""

import io
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from hdc_venice.report.plots import plot_analysis
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import open_atomic, write_json
from hdc_venice.venice import Cache
from hdc_venice.venice.analysis.summary import Analysis

PLOT_FORMATS = ("png", "pdf")
PLOT_CREATOR = "hdc-venice plot"  # In each file's metadata. It identifies an earlier output.
PLOT_DPI = 150
# Matplotlib's `pdf.fonttype` for TrueType. Publishers refuse the default, Type 3.
_TRUETYPE_FONTS = 42


class PlotFiles:
    """Plots that are rendered as they are added, and then written to `directory` together."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._contents: dict[Path, bytes] = {}

    def add_figure(self, name: str, figure: Figure) -> bytes:
        """Render `figure` in each of `PLOT_FORMATS`, and return its PNG."""
        stem = re.sub(r"[^\w+-]", "_", name)
        while self.directory / f"{stem}.png" in self._contents:
            stem += "_"
        for plot_format in PLOT_FORMATS:
            buffer = io.BytesIO()
            metadata = {"Creator": PLOT_CREATOR}
            with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE_FONTS}):
                figure.savefig(buffer, format=plot_format, dpi=PLOT_DPI, metadata=metadata)
            figure.set_layout_engine("none")  # The first format has computed the layout.
            self._contents[self.directory / f"{stem}.{plot_format}"] = buffer.getvalue()
        return self._contents[self.directory / f"{stem}.png"]

    def require_replaceable(self) -> None:
        """Raise `InputError` if `write_files` would replace a file that is not an earlier plot."""
        for path in self._contents:
            if path.exists() and not _is_earlier_plot(path):
                raise InputError(
                    f"{path}: already exists, and is not an earlier output of this command. Move "
                    "it, or choose another name for the output"
                )

    def write_files(self) -> None:
        for path, content in self._contents.items():
            with open_atomic(path) as file:
                file.write(content)


def _is_earlier_plot(path: Path) -> bool:
    return path.is_file() and PLOT_CREATOR.encode() in path.read_bytes()


def write_analysis(cache: Cache, analysis: Analysis, output_directory: Path) -> None:
    """Write analysis.json and the plots."""
    write_json(output_directory / "analysis.json", analysis.metrics)
    plot_files = PlotFiles(output_directory)
    for name, figure in plot_analysis(cache, analysis).items():
        plot_files.add_figure(name, figure)
    plot_files.write_files()
