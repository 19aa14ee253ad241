#!/usr/bin/env python
"""Write docs/api.md from the docstrings of the public names."""

import importlib
import inspect
from pathlib import Path
from typing import Any

API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEADER = """# API reference

These are the public names. Each line is the start of a docstring, and `help(name)` shows the rest.
`python tools/write_api_reference.py` writes this page.
"""
PUBLIC_NAMES = {
    "hdc_venice": (
        "Predictor",
        "Prediction",
        "InputError",
        "reuse_freed_memory",
        "add_hdc_venice_config",
        "attach_postprocessor",
        "detach_postprocessor",
    ),
    "hdc_venice.prediction": ("divide",),
    "hdc_venice.d2": (
        "HDC",
        "ReferringMapper",
        "ReferringEvaluator",
        "Tap",
        "build_optimizer",
        "config_path",
        "load_config",
        "load_model",
        "save_model",
        "register_dataset",
    ),
    "hdc_venice.modeling": (
        "FUSION_REGISTRY",
        "PIXEL_DECODER_REGISTRY",
        "SEMANTIC_DECODER_REGISTRY",
        "HEAD_REGISTRY",
        "CRITERION_REGISTRY",
        "LOSS_REGISTRY",
        "register_config_key",
        "record_features",
        "select_images",
        "LanguageFusion",
        "PixelDecoder",
        "CoarsePixelDecoder",
        "SemanticDecoder",
        "LevelKernels",
        "GatedKernels",
        "CountHead",
        "InstanceHead",
        "DetailHead",
        "ObjectProposalHead",
        "ObjectSelectionHead",
        "DenseCriterion",
        "ObjectCriterion",
    ),
    "hdc_venice.engine": ("Trainer",),
    "hdc_venice.cli": ("main",),
    "hdc_venice.venice": (
        "Candidates",
        "Venice",
        "Recipe",
        "Cache",
        "label",
        "build_cache",
        "fit",
        "Samples",
        "Selection",
    ),
    "hdc_venice.venice.hosts": (
        "from_queries",
        "from_mask",
        "from_objects",
        "from_mask2former",
        "without_padding",
        "from_deris",
        "from_sam",
    ),
    "hdc_venice.venice.sam": ("Sam",),
    "hdc_venice.data": ("load_dataset", "Record"),
    "hdc_venice.data.conversion.synthetic": ("generate_scene",),
    "hdc_venice.data.images": ("read_image",),
    "hdc_venice.devices": ("choose_device",),
    "hdc_venice.weights": ("fingerprint",),
    "hdc_venice.ops": (
        "grid_signature",
        "grid_signature_reference",
        "ms_deform_attn",
        "ms_deform_attn_reference",
    ),
}


def format_signature(value: Any) -> str:
    """Return the parameters without annotations. An optional one ends in `=…`."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | tuple)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    formatted_parameters = (
        str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        + ("" if parameter.default is parameter.empty else "=…")
        for parameter in parameters
    )
    return f"({', '.join(formatted_parameters)})"


def format_entry(name: str, value: Any) -> str:
    value = getattr(value, "_init_fn", value)  # The function that a torch custom operator wraps.
    summary = " ".join(inspect.cleandoc(value.__doc__).split("\n\n")[0].split())
    return f"- `{name}{format_signature(value)}`: {summary}\n"


def build_api_reference() -> str:
    sections = [HEADER]
    for module_name, names in PUBLIC_NAMES.items():
        module = importlib.import_module(module_name)
        entries = "".join(format_entry(name, getattr(module, name)) for name in names)
        sections.append(f"## `{module_name}`\n\n{entries}")
    return "\n".join(sections)


if __name__ == "__main__":
    API_PAGE.write_text(build_api_reference())
