"""Converting the files that the authors of HDC and Venice released."""

from pathlib import Path

from hdc_venice.hdc.checkpoint.convert_cohd import detect_swin_size, extract_state_dict
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.hashing import digest_to_key, hash_file
from hdc_venice.venice.fitting import convert_released
from hdc_venice.weights import read_tensors


def convert_released_file(source: Path, target: Path, text_encoder: str | None = None) -> str:
    """Convert `source`, which is an HDC model, a Venice re-ranker or a Venice feature cache.

    Args:
        target: the file to write, or the directory for a cache.
        text_encoder: a directory with bert-base-uncased's tokenizer, for an HDC model.

    Returns:
        A message that says what was written.
    """
    content = read_tensors(source)
    if "format" in content:
        raise InputError(f"{source}: is already a file of hdc_venice, so it needs no converting")
    if target.exists() and target.samefile(source):
        raise InputError(
            f"{target}: would overwrite the file that is being imported. Choose another target"
        )
    with prefix_errors(source):
        if convert_released.is_released_cache(content):
            source_hash = f"{digest_to_key(hash_file(source)):x}"
            convert_released.convert_cache(content, target, source_hash)
            return f"Wrote the feature cache {target}"
        state_dict = extract_state_dict(content)
        if convert_released.is_released_reranker(state_dict):
            convert_released.convert_checkpoint(content, state_dict).save(target)
            return f"Wrote the Venice re-ranker {target}"
    swin_size = detect_swin_size(content)
    if not swin_size:
        raise InputError(f"{source}: is not the authors' Swin-T or Swin-B model, nor their Venice")
    _convert_hdc_model(source, target, text_encoder)
    return f"Wrote {target}, a model of configs/grefcoco/cohd_swin_{swin_size}.yaml"


def _convert_hdc_model(source: Path, target: Path, text_encoder: str | None) -> None:
    # Imported here, because the model is slow to import and Venice's files do not need it.
    from hdc_venice.hdc.checkpoint.loading import load_plain_model, save_model
    from hdc_venice.hdc.checkpoint.model_file import ModelFile

    save_model(load_plain_model(ModelFile.from_cohd(source, text_encoder)), target)
