"""Plots of the Venice analysis, of loss curves, and of HDC's logits at each level.

Venice is a re-ranker, and the host is the model whose candidate masks it chooses among. A sample's
gap is the best candidate's IoU minus that of the host's own prediction, and a failure is a sample
whose gap exceeds a margin. The gate decides whether Venice replaces the host's prediction. A
`Cache` holds each sample's candidates and their true IoUs.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation
from PIL import Image
from torch import Tensor

from hdc_venice.ops.signature.reference import GRID_SIZES
from hdc_venice.report.drawing import (
    GT_COLORS,
    PREDICTION_COLORS,
    Color,
    draw_outlines,
    read_thumbnail,
)
from hdc_venice.utils.errors import InputError
from hdc_venice.venice import Cache
from hdc_venice.venice.analysis.summary import Analysis
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.features import get_cell_means
from hdc_venice.venice.fitting.image_paths import read_image_paths
from hdc_venice.venice.samples import THUMBNAIL_SIZE

logger = logging.getLogger(__name__)

ACCENT_COLOR = "#2166ac"
NEUTRAL_COLOR = "#9aa5b1"
HARM_COLOR = "#b2182b"
FIGURE_SIZE = (3.8, 3.3)  # In inches, about one column of a paper.
LEGEND_OFFSET = 0.4  # In inches below the axes, which clears the x label.
LEGEND_LINE_HEIGHT = 0.2  # In inches.
# The width of an image in a gallery row, relative to that of a plot of grid cell means.
IMAGE_PANEL_WIDTH = 2.2
MAX_GALLERY_ROWS = 6
GALLERY_IMAGE_SIZE = 320
MAX_LEGEND_LENGTH = 30  # In characters. A longer run name is cut from the start.
MAX_TITLE_LENGTH = 100  # In characters.


class LevelMaps(NamedTuple):
    expression: str
    image: np.ndarray  # (H, W, 3)
    level_logits: Sequence[np.ndarray]  # Each (h, w), coarsest first.


type _DrawPanel = Callable[[Axes, Cache, Analysis], None]


def plot_analysis(cache: Cache, analysis: Analysis) -> dict[str, Figure]:
    """Return the plots of `venice analyze`, by the stem of their file names."""
    plots = _plot_panels(cache, analysis, _ALL_PANELS)
    plots["overview"] = Figure((14, 7), layout="constrained")
    panels = zip(plots["overview"].subplots(2, 4).flat, _ALL_PANELS.values(), strict=True)
    for axes, draw_panel in panels:
        draw_panel(axes, cache, analysis)
    return plots | plot_galleries(cache, analysis.results.sample_indices, analysis.results.choice)


def plot_galleries(cache: Cache, sample_indices: Tensor, choices: Tensor) -> dict[str, Figure]:
    """Return the galleries of the largest gains and losses among Venice's (M) `choices`."""
    plots = {}
    iou_changes = gather_candidates(cache.gt_gains[sample_indices], choices).numpy()
    image_keys = cache.images[sample_indices].numpy()
    for name, magnitudes in (("best_repairs", iou_changes), ("worst_switches", -iou_changes)):
        ranking = np.argsort(-magnitudes, kind="stable")[: (magnitudes > 0).sum()]
        # The expressions of one object change together, so each image is shown once.
        _, first_positions = np.unique(image_keys[ranking], return_index=True)
        if shown := ranking[np.sort(first_positions)[:MAX_GALLERY_ROWS]].tolist():
            plots[name] = _plot_gallery(cache, sample_indices[shown], choices[shown])
    return plots


def plot_diagnostics(cache: Cache, analysis: Analysis) -> dict[str, Figure]:
    """Return the plots for the HTML report, which states the gain elsewhere."""
    return _plot_panels(cache, analysis, _DIAGNOSTIC_PANELS)


def _plot_panels(
    cache: Cache, analysis: Analysis, panels: Mapping[str, _DrawPanel]
) -> dict[str, Figure]:
    plots = {}
    for name, draw_panel in panels.items():
        plots[name] = Figure(FIGURE_SIZE, layout="constrained")
        draw_panel(plots[name].subplots(), cache, analysis)
    return plots


def _draw_oracle(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    sample_indices = analysis.results.sample_indices
    host_ious = 100 * gather_candidates(cache.ious[sample_indices], cache.default[sample_indices])
    best_ious = host_ious + 100 * cache.gt_gains[sample_indices].amax(1)
    extent = (0, 100, 0, 100)
    axes.hexbin(
        host_ious, best_ious, gridsize=25, bins="log", cmap="Blues", extent=extent, vmin=0.5
    )
    axes.set(
        title="What there is to gain",
        xlabel="IoU of the host's prediction",
        ylabel="IoU of the best candidate",
    )


def _draw_severity(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    bands = analysis.metrics["severity"]
    axes.bar(
        [f"{band['gap']}\n({band['samples']})".replace(" to ", "-") for band in bands],
        [band["change"] or 0 for band in bands],
        color=ACCENT_COLOR,
    )
    axes.set(title="By severity", xlabel="gap to the best (samples)", ylabel="change in IoU")


def _draw_roc(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    gate = analysis.metrics["gate"]
    axes.plot([0, 1], [0, 1], ":", gate["false_alarms"], gate["hits"], color=ACCENT_COLOR)
    auc = "n/a" if gate["AUC"] is None else f"{gate['AUC']:.2f}"
    axes.set(title=f"The gate's ROC (AUC {auc})", xlabel="false alarms", ylabel="failures found")


def _draw_gaps(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    oracle_gaps = 100 * cache.gt_gains[analysis.results.sample_indices].amax(1)
    axes.hist(oracle_gaps[oracle_gaps > 0], bins=20, range=(0, 100), color=NEUTRAL_COLOR)
    axes.set(title="Where an alternative is better", xlabel="gap to the best", ylabel="samples")


def _draw_baselines(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    effects = {**analysis.metrics["baselines"], "Venice": analysis.metrics["venice"]}
    for row, (name, effect) in enumerate(effects.items()):
        axes.barh(row, effect["change"], color=ACCENT_COLOR if name == "Venice" else NEUTRAL_COLOR)
        axes.plot(effect["intervals"]["change"], [row, row], color="black")
    axes.axvline(0, color="black", linewidth=0.5)
    axes.set_yticks(range(len(effects)), list(effects))
    axes.set(title="Against the baselines", xlabel="change in mIoU, 95% interval")


def _draw_coverage(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    _draw_curves(axes, analysis.metrics["sweep"], x_key="coverage")
    axes.set(title="Coverage against risk", xlabel="samples above the threshold, %")


def _draw_threshold_sweep(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    _draw_curves(axes, analysis.metrics["sweep"], x_key="threshold")
    axes.set(title="Threshold sweep", xlabel="threshold")


def _draw_top_k(axes: Axes, cache: Cache, analysis: Analysis) -> None:
    _draw_curves(axes, analysis.metrics["top_k"], x_key="k")
    axes.set(title="Top-K", xlabel="candidates kept")


_DIAGNOSTIC_PANELS: dict[str, _DrawPanel] = {
    "oracle": _draw_oracle,
    "severity": _draw_severity,
    "roc": _draw_roc,
    "gaps": _draw_gaps,
}
_ALL_PANELS: dict[str, _DrawPanel] = {
    **_DIAGNOSTIC_PANELS,
    "baselines": _draw_baselines,
    "coverage": _draw_coverage,
    "threshold_sweep": _draw_threshold_sweep,
    "top_k": _draw_top_k,
}


def _draw_curves(axes: Axes, points: list[dict[str, Any]], x_key: str) -> None:
    x_values = [point[x_key] for point in points]
    for y_key, color in (("change", ACCENT_COLOR), ("harmful_switches", HARM_COLOR)):
        axes.plot(x_values, [point[y_key] for point in points], ".-", color=color)
    _draw_legend(axes, ["change in mIoU", "harmful switches, %"])


def _draw_legend(axes: Axes, labels: Sequence[str]) -> None:
    """Label the lines of `axes` below it, where the legend covers none of them."""
    x_label_offset = ScaledTranslation(0, -LEGEND_OFFSET, axes.figure.dpi_scale_trans)
    legend = axes.legend(
        axes.lines,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=axes.transAxes + x_label_offset,
        frameon=False,
    )
    for text in legend.texts:
        text.set_parse_math(False)


def _plot_gallery(cache: Cache, sample_indices: Tensor, choices: Tensor) -> Figure:
    """Plot a row per sample: the ground truth, then the host's and Venice's mask with its grids."""
    figure = Figure((15, 2.1 * len(sample_indices)), layout="constrained")
    features = cache.gather_field("values", sample_indices).float()
    captions = cache.gather_field("captions", sample_indices).numpy()
    thumbnails = np.unpackbits(cache.gather_field("thumbnails", sample_indices).numpy(), axis=2)
    image_paths = read_image_paths(cache)
    for row, subfigure in enumerate(figure.subfigures(len(sample_indices), squeeze=False).flat):
        sample_index = int(sample_indices[row])
        caption = captions[row].tobytes().rstrip(b"\0").decode(errors="ignore")
        subfigure.suptitle(caption or f"sample {sample_index}", x=0.01, ha="left", parse_math=False)
        image = _read_gallery_image(image_paths[sample_index])
        *candidate_masks, gt_mask = thumbnails[row].reshape(thumbnails.shape[1], -1, THUMBNAIL_SIZE)
        panels = [("ground truth", _draw_gallery_mask(image, gt_mask, GT_COLORS))]
        selected = {"host": int(cache.default[sample_index]), "Venice": int(choices[row])}
        for name, choice in selected.items():
            is_none = bool(cache.no_target[sample_index, choice])
            mask = np.zeros_like(gt_mask) if is_none else candidate_masks[choice]
            iou = 100 * cache.ious[sample_index, choice]
            title = f"{name}: {'none, ' if is_none else ''}IoU {iou:.0f}"
            panels.append((title, _draw_gallery_mask(image, mask, PREDICTION_COLORS)))
            for size in GRID_SIZES:
                cell_means = get_cell_means(features[row, choice], size).view(size, size)
                panels.append((f"{size} x {size}", cell_means.numpy()))
        widths = [IMAGE_PANEL_WIDTH if panel.ndim == 3 else 1 for _, panel in panels]
        row_axes = subfigure.subplots(1, len(panels), width_ratios=widths)
        for axes, (title, panel) in zip(row_axes, panels, strict=True):
            axes.imshow(panel, "viridis", vmin=0, vmax=1)
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    return figure


def _read_gallery_image(path: str | None) -> np.ndarray:
    """Return (H, W, 3): the image, or a gray square if its path is unknown or unreadable."""
    if path:
        try:
            return np.asarray(read_thumbnail(path, GALLERY_IMAGE_SIZE))
        except InputError as error:
            logger.warning(f"A gallery has masks without their image: {error}")
    return np.full((GALLERY_IMAGE_SIZE, GALLERY_IMAGE_SIZE, 3), 200, np.uint8)


def _draw_gallery_mask(image: np.ndarray, mask: np.ndarray, colors: Sequence[Color]) -> np.ndarray:
    if not mask.size:  # A cache imported from the Venice-H1 authors' files has no masks.
        return image
    height, width, _ = image.shape
    resized_mask = Image.fromarray(255 * mask).resize((width, height), Image.Resampling.BILINEAR)
    return draw_outlines(image, [np.asarray(resized_mask) > 127], colors)


def plot_loss_curves(
    losses_by_run: Mapping[str, Mapping[str, Mapping[int, float]]],
) -> dict[str, Figure]:
    """Return a plot for each loss, by its name, with a line for each run that has it.

    Args:
        losses_by_run: the values by run name, loss name and iteration.
    """
    plots = {}
    for loss_name in sorted({name for losses in losses_by_run.values() for name in losses}):
        figure = Figure(FIGURE_SIZE, layout="constrained")
        axes = figure.subplots()
        labels = []
        for run_index, (run_name, losses) in enumerate(losses_by_run.items()):
            if iterations := sorted(losses.get(loss_name, ())):
                values = [losses[loss_name][iteration] for iteration in iterations]
                axes.plot(iterations, values, ".-", color=f"C{run_index}")
                labels.append(run_name[-MAX_LEGEND_LENGTH:])
        if len(losses_by_run) > 1:
            _draw_legend(axes, labels)
            figure.set_figheight(figure.get_figheight() + LEGEND_LINE_HEIGHT * len(labels))
        axes.set_title(loss_name, parse_math=False)
        axes.set(xlabel="step", yscale="log")
        plots[loss_name] = figure
    return plots


def plot_level_maps(samples: Sequence[LevelMaps]) -> Figure:
    """Plot each sample's image and its logits at every level, as in figure 7 of the HDC paper."""
    figure = Figure((10, 2.6 * len(samples)), layout="constrained")
    subfigures = figure.subfigures(len(samples), squeeze=False).flat
    for subfigure, sample in zip(subfigures, samples, strict=True):
        title = sample.expression[:MAX_TITLE_LENGTH]
        subfigure.suptitle(title, x=0.01, ha="left", parse_math=False)
        image_axes, *level_axes = subfigure.subplots(1, 1 + len(sample.level_logits))
        extent = image_axes.imshow(sample.image).get_extent()
        for level, (axes, logits) in enumerate(zip(level_axes, sample.level_logits, strict=True)):
            axes.imshow(logits, "magma", extent=extent, interpolation="bilinear")
            axes.set_title(f"level {level + 1}", fontsize=9)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure
