"""The features of frozen encoders: computed once, and read from disk at every step."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from detectron2.utils import comm
from torch import Tensor, nn

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.d2.mapper import InputImage
from hdc_venice.d2.meta_arch import HDC
from hdc_venice.data.images import read_image
from hdc_venice.engine.data.feature_cache import Entry, FeatureCache
from hdc_venice.hdc.batch import CollatedBatch, stack_images, to_input_tensor
from hdc_venice.hdc.checkpoint.local_paths import remove_encoder_path
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.hdc.network import CachedFeatures
from hdc_venice.utils.files import get_cache_directory
from hdc_venice.utils.hashing import hash_chunks, hash_to_hex
from hdc_venice.utils.progress import show_progress

IMAGES_PER_SHARD = 32
# The image encoder's batch size, by device type. A CPU gains no speed from larger batches. Each
# size divides `IMAGES_PER_SHARD`.
IMAGE_BATCH_SIZES = {"cpu": 1, "cuda": 16}
EXPRESSIONS_PER_SHARD = 4096
TEXT_BATCH_SIZE = 128
# The number of inputs that `estimate_fill_seconds` encodes to extrapolate the total time.
NUM_TIMED_IMAGES = 2
NUM_TIMED_EXPRESSIONS = 64
# The number of hex digits in the hashes that name a cache's directory and key an expression.
CACHE_NAME_LENGTH = 16
TEXT_KEY_LENGTH = 24


class _EncodingJob(NamedTuple):
    """The entries that one cache lacks."""

    cache: FeatureCache
    inputs: dict[str, str]  # Image paths or expressions, by cache key.
    encode: Callable[[Sequence[str]], list[Entry]]
    shard_size: int
    num_timed_inputs: int
    progress_unit: str


class FrozenFeatures:
    """A cache for each frozen encoder, in a directory named after its weights and settings.

    Images are keyed by a hash of their file, and expressions by a hash of their text. An encoder
    that is being trained has no cache.
    """

    def __init__(self, model: HDC) -> None:
        self.image_cache: FeatureCache | None = None
        self.text_cache: FeatureCache | None = None
        cfg = model.cfg
        backbone = model.network.backbone
        if isinstance(backbone, EncoderBackbone) and backbone.encoder.is_frozen:
            self.image_cache = _open_cache(
                backbone.encoder,
                remove_encoder_path(backbone.config_json),
                backbone.encoder.hidden_states,
                model.input_size,
                (cfg.INPUT.FORMAT, list(cfg.MODEL.PIXEL_MEAN), list(cfg.MODEL.PIXEL_STD)),
            )
        if cfg.MODEL.HDC.TEXT.FROZEN:
            self.text_cache = _open_cache(
                model.network.text,
                remove_encoder_path(model.metadata.text_config),
                model.network.text.hidden_states,
                (model.tokenizer.serialized, model.tokenizer.max_length),
            )

    def read_image_features(self, image_key: int) -> InputImage | None:
        """Return the resized image and its feature maps, or None if the encoder is not frozen."""
        if self.image_cache is None:
            return None
        entry = self.image_cache[str(image_key)]
        pixels = entry.pop("pixels").permute(2, 0, 1)
        height, width = entry.pop("size").tolist()
        return InputImage(pixels, (height, width), [entry[name] for name in sorted(entry)])

    def read_text_features(self, expression: str) -> dict[str, Tensor]:
        """Return a sample's `text_features`: (1 + T, C), the sentence vector and then the words."""
        if self.text_cache is None:
            return {}
        return {"text_features": self.text_cache[_hash_expression(expression)]["rows"]}

    @torch.no_grad()
    def encode_batch(self, model: HDC, batch: CollatedBatch) -> CollatedBatch:
        """Compute a batch's frozen features directly, without reading the caches."""
        features = CachedFeatures()
        if self.image_cache is not None:
            images = model.normalize_images(batch.images)
            features = CachedFeatures(_get_vision_encoder(model)(images))
        if self.text_cache is not None:
            text = model.network.text(batch.token_ids, batch.attention_mask)
            features = features._replace(text=(text.words, text.sentence))
        return batch._replace(cached_features=features)

    @torch.no_grad()
    def fill_caches(
        self, model: HDC, image_paths: Mapping[int, str], expressions: Iterable[str]
    ) -> None:
        """Compute the missing entries, divided among the processes."""
        for job in self._list_jobs(model, image_paths, expressions):
            _run_encoding_job(job)

    @torch.no_grad()
    def estimate_fill_seconds(
        self, model: HDC, image_paths: Mapping[int, str], expressions: Iterable[str]
    ) -> float:
        """Extrapolate the duration of `fill_caches` from a few inputs.

        Raises an `InputError` if the disk lacks space for the missing entries.
        """
        seconds = 0.0
        for job in self._list_jobs(model, image_paths, expressions):
            if not job.inputs:
                continue
            # Keys are hashes, so the smallest ones are an unbiased sample.
            timed_keys = sorted(job.inputs)[: job.num_timed_inputs]
            start_time = time.perf_counter()
            entries = job.encode([job.inputs[key] for key in timed_keys])
            scale = len(job.inputs) / len(entries)
            seconds += scale * (time.perf_counter() - start_time)
            num_bytes = sum(tensor.nbytes for entry in entries for tensor in entry.values())
            job.cache.require_disk_space(int(scale * num_bytes))
        return seconds / comm.get_world_size()

    def _list_jobs(
        self, model: HDC, image_paths: Mapping[int, str], expressions: Iterable[str]
    ) -> list[_EncodingJob]:
        jobs = []
        if self.image_cache is not None:
            paths = {str(key): path for key, path in image_paths.items()}
            image_job = _EncodingJob(
                self.image_cache,
                inputs={key: path for key, path in paths.items() if key not in self.image_cache},
                encode=functools.partial(_encode_images, model),
                shard_size=IMAGES_PER_SHARD,
                num_timed_inputs=max(NUM_TIMED_IMAGES, IMAGE_BATCH_SIZES[model.device.type]),
                progress_unit="image",
            )
            jobs.append(image_job)
        if self.text_cache is not None:
            # Expressions of similar length need little padding.
            sorted_expressions = sorted(set(expressions), key=lambda text: (len(text), text))
            texts = {_hash_expression(text): text for text in sorted_expressions}
            text_job = _EncodingJob(
                self.text_cache,
                inputs={key: text for key, text in texts.items() if key not in self.text_cache},
                encode=functools.partial(_encode_expressions, model),
                shard_size=EXPRESSIONS_PER_SHARD,
                num_timed_inputs=NUM_TIMED_EXPRESSIONS,
                progress_unit="expression",
            )
            jobs.append(text_job)
        return jobs


def _get_vision_encoder(model: HDC) -> nn.Module:
    return model.network.backbone.get_submodule("encoder")


def _open_cache(encoder: nn.Module, *settings: object) -> FeatureCache:
    """Open the cache for `encoder`'s weights and `settings`. Their hash names the directory."""
    weights = (tensor.cpu().contiguous().numpy().data for tensor in encoder.state_dict().values())
    digest = hash_chunks(itertools.chain([repr(settings).encode()], weights))
    return FeatureCache(get_cache_directory() / "features" / digest.hex()[:CACHE_NAME_LENGTH])


def _hash_expression(expression: str) -> str:
    return hash_to_hex(expression, length=TEXT_KEY_LENGTH)


def _run_encoding_job(job: _EncodingJob) -> None:
    shards = list(itertools.batched(job.inputs, job.shard_size))
    # Each machine may have its own cache, so only the processes of one machine divide the work.
    local_shards = shards[comm.get_local_rank() :: comm.get_local_size()]
    with show_progress(
        None,
        "Encoding",
        total=sum(map(len, local_shards)),
        unit=job.progress_unit,
        disable=not comm.is_main_process(),
    ) as progress_bar:
        for keys in local_shards:
            entries = job.encode([job.inputs[key] for key in keys])
            job.cache.add_entries(dict(zip(keys, entries, strict=True)))
            progress_bar.update(len(keys))
    if comm.get_world_size() > 1:
        comm.synchronize()
        job.cache.refresh_index()
        comm.synchronize()


def _encode_images(model: HDC, paths: Sequence[str]) -> list[Entry]:
    encoder = _get_vision_encoder(model)
    install_fast_layers(encoder, torch.float32)
    batch_size = IMAGE_BATCH_SIZES[model.device.type]
    entries = []
    # Decoding an image takes longer than encoding it on a GPU, so threads read ahead.
    with ThreadPoolExecutor(batch_size) as pool:
        images = pool.map(functools.partial(_read_input_image, model), paths)
        for batch in itertools.batched(images, batch_size):
            # Every batch has the same size, so that the features do not depend on the batch.
            pixels = [image.pixels for image in batch]
            pixels += pixels[-1:] * (batch_size - len(batch))
            inputs = model.normalize_images(stack_images(pixels).to(model.device))
            feature_maps = [_to_cpu_float16(feature_map) for feature_map in encoder(inputs)]
            for index, image in enumerate(batch):
                entry = {"pixels": image.pixels.permute(1, 2, 0), "size": torch.tensor(image.size)}
                for level, feature_map in enumerate(feature_maps):
                    entry[f"map{level}"] = feature_map[index]
                entries.append(entry)
    return entries


def _read_input_image(model: HDC, path: str) -> InputImage:
    image = read_image(path)
    return InputImage(to_input_tensor(image, model.input_size), (image.height, image.width))


def _encode_expressions(model: HDC, expressions: Sequence[str]) -> list[Entry]:
    install_fast_layers(model.network.text, torch.float32)
    entries = []
    for batch in itertools.batched(expressions, TEXT_BATCH_SIZE):
        tokens = [tensor.to(model.device) for tensor in model.tokenizer(list(batch))]
        text = model.network.text(*tokens)
        features = _to_cpu_float16(torch.cat([text.sentence[:, None], text.words], dim=1))
        token_counts = text.attention_mask.sum(dim=1).tolist()
        for padded_features, token_count in zip(features, token_counts, strict=True):
            entries.append({"rows": padded_features[: 1 + token_count]})
    return entries


def _to_cpu_float16(features: Tensor) -> Tensor:
    max_value = torch.finfo(torch.float16).max
    return features.clamp(-max_value, max_value).half().cpu()
