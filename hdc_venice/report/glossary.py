"""The names of the benchmarks, and the explanations of the metrics on the HTML pages."""

from hdc_venice.metrics.summary import SIZE_BAND_STARTS

BENCHMARK_TITLES = {
    "grefcoco": "gRefCOCO",
    "refcoco": "RefCOCO",
    "refcoco_google": "RefCOCO (Google)",
    "refcoco+": "RefCOCO+",
    "refcocog": "RefCOCOg",
    "refcocog_google": "RefCOCOg (Google)",
    "refzom": "Ref-ZOM",
    "rrefcoco": "R-RefCOCO",
    "rrefcoco+": "R-RefCOCO+",
    "rrefcocog": "R-RefCOCOg",
    "rrsisd": "RRSIS-D",
    "reasonseg": "ReasonSeg",
    "mscxr": "MS-CXR",
    "m3d": "M3D",
}
SIZE_BANDS_DESCRIPTION = (
    f"A small target covers under {SIZE_BAND_STARTS['medium']:.0%} of its image, and a large one "
    f"{SIZE_BAND_STARTS['large']:.0%} or more."
)
_MEAN_IOU_DESCRIPTION = "The mean intersection over union (IoU) of prediction and ground truth."
_OVERALL_IOU_DESCRIPTION = "All intersections over all unions, so that large targets weigh more."
# In the order of the columns of a table.
METRIC_DESCRIPTIONS = {
    "samples": "The number of expressions.",
    "gIoU": f'{_MEAN_IOU_DESCRIPTION} A right "none" counts as 100.',
    "cIoU": _OVERALL_IOU_DESCRIPTION,
    "mIoU": _MEAN_IOU_DESCRIPTION,
    "oIoU": _OVERALL_IOU_DESCRIPTION,
    "N-acc": 'The fraction of expressions without a target whose prediction is "none".',
    "T-acc": 'The fraction of expressions with a target whose prediction is not "none".',
    **{
        f"Pr@{percent / 100}": (
            f"The fraction of expressions with a target whose IoU is at least {percent}."
        )
        for percent in (50, 60, 70, 80, 90)
    },
    "C-acc": "The fraction of expressions whose predicted counts are right in every category.",
    "Acc": "The fraction of expressions without a target whose mask is empty.",
    "mRR": "The fraction of a reference's expressions without a target whose mask is empty, on "
    "average.",
    "rIoU": "A reference's IoU, with the pixels predicted for its expressions without a target "
    "added to the union.",
    "always_none": 'The score of predicting "none" for every expression.',
    "empty_masks": 'The fraction of predictions that are "none" or an empty mask.',
}
