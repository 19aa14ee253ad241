"""Forward hooks that run Venice behind any meta-architecture, without changes to its code.

Venice is a re-ranker that selects one of the candidate masks of another model, the host. An adapter
converts the outputs of one of the host's submodules to those `Candidates`. DeRIS is a third-party
referring segmentation model.
"""

import functools
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from hdc_venice.d2.adapters.instances import InstancesAdapter, to_result_dicts
from hdc_venice.d2.adapters.padding import compute_unpadded_fractions
from hdc_venice.d2.meta_arch import HDC, build_instances, require_venice_support, result_from_dict
from hdc_venice.hdc.open_vocabulary.finetuning.model import reject_tuned_open_model
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.utils.errors import InputError, format_list, suggest_name
from hdc_venice.venice import Candidates, hosts
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.reranking import Reranking
from hdc_venice.weights import fingerprint

Adapter = Callable[[Any], Candidates]
Postprocessor = Callable[[Candidates, list[dict[str, Any]], str], None]

POSTPROCESSOR_REGISTRY = Registry("POSTPROCESSOR")
POSTPROCESSOR_REGISTRY.__doc__ = """Post-processors, built as `cls(cfg)` and called as
`(candidates, results, host_fingerprint)`. They change the host's list of results in place."""


class _BuiltinAdapter(NamedTuple):
    build: Callable[[CfgNode], Adapter]  # Takes `cfg.MODEL.VENICE`.
    module_name: str  # The submodule whose outputs the adapter takes.


def _bind_threshold(function: Callable[..., Candidates], venice_cfg: CfgNode) -> Adapter:
    if venice_cfg.UNION_ABOVE is None:
        return function
    return functools.partial(function, union_above=venice_cfg.UNION_ABOVE)


def _build_instances_adapter(venice_cfg: CfgNode) -> Adapter:
    if venice_cfg.TAP:
        raise InputError(
            "MODEL.VENICE.TAP must be None with MODEL.VENICE.ADAPTER 'instances', which reads and "
            f"changes the model's own results, got {venice_cfg.TAP!r}"
        )
    return InstancesAdapter(venice_cfg.DETECTIONS, venice_cfg.UNION_ABOVE)


ADAPTERS = {
    "hdc": _BuiltinAdapter(lambda _: hosts.from_hdc, "network"),
    "instances": _BuiltinAdapter(_build_instances_adapter, ""),
    "mask2former": _BuiltinAdapter(
        functools.partial(_bind_threshold, hosts.from_mask2former), "sem_seg_head"
    ),
    "deris": _BuiltinAdapter(
        functools.partial(_bind_threshold, hosts.from_deris), "perception_branch"
    ),
}


class _CapturedCall(threading.local):
    """The values captured from one thread's last forward call. A copy starts empty."""

    outputs: Any
    inputs: object = None
    padded_images: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _CapturedCall, ()


class Tap:
    """Captures the outputs of a host's submodule in evaluation mode, separately for each thread.

    Use it as a context manager, or call `remove` to unregister its hooks.

    Args:
        adapter: maps the outputs of `MODEL.VENICE.TAP`, or else of the model, to `Candidates`.
            By default, the one that `MODEL.VENICE.ADAPTER` names.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode, adapter: Adapter | None = None) -> None:
        reject_tuned_open_model(model, "Venice")
        require_venice_support(type(model))
        venice_cfg = cfg.MODEL.VENICE
        if venice_cfg.ADAPTER not in ADAPTERS:
            raise InputError(
                f"MODEL.VENICE.ADAPTER must be one of {format_list(ADAPTERS)}, "
                f"got {venice_cfg.ADAPTER!r}"
            )
        if venice_cfg.TAP is not None:
            module_name = venice_cfg.TAP
        elif adapter is None and isinstance(model, OpenVocabularyModel):
            module_name = "candidates"
        elif adapter is None:
            module_name = ADAPTERS[venice_cfg.ADAPTER].module_name
        else:
            module_name = ""  # The model itself.
        modules = dict(model.named_modules())
        if module_name not in modules:
            raise InputError(
                f"the model has no submodule {module_name!r}: set MODEL.VENICE.ADAPTER or "
                f"MODEL.VENICE.TAP.{suggest_name(module_name, modules)}"
            )
        self.adapter = (
            ADAPTERS[venice_cfg.ADAPTER].build(venice_cfg) if adapter is None else adapter
        )
        self._captured = _CapturedCall()
        self._handles = [modules[module_name].register_forward_hook(self._capture_outputs)]
        if adapter is None and venice_cfg.ADAPTER == "mask2former":
            # Its masks span the padded batch, so `take` needs the sizes before and after padding.
            self._handles.append(
                model.register_forward_pre_hook(self._capture_inputs, with_kwargs=True)
            )
            if "backbone" in modules:
                self._handles.append(
                    modules["backbone"].register_forward_pre_hook(self._capture_padded_images)
                )

    def __enter__(self) -> "Tap":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def take(self) -> Candidates:
        """Return the candidates of this thread's last forward call, and release its tensors."""
        captured = vars(self._captured)
        inputs = captured.pop("inputs", None)
        padded_images = captured.pop("padded_images", None)
        candidates = self.adapter(captured.pop("outputs"))
        fractions = compute_unpadded_fractions(inputs, padded_images, candidates.logits)
        return hosts.without_padding(candidates, fractions) if fractions else candidates

    def _capture_outputs(self, module: nn.Module, args: tuple[object, ...], outputs: Any) -> None:
        if not module.training:
            self._captured.outputs = outputs

    def _capture_inputs(
        self, module: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        if not module.training:
            self._captured.inputs = args[0] if args else next(iter(kwargs.values()), None)

    def _capture_padded_images(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if not module.training and args and isinstance(args[0], Tensor):
            self._captured.padded_images = args[0]


class VenicePostprocessor(Reranking):
    """Sets each result's `logits` and `no_target` to those of the candidate that Venice selects,
    and adds `venice`, a `SampleVerdict` that describes all candidates. For a host that predicts
    objects, also sets `instance_chosen`, which flags those in the selected mask."""

    def __call__(
        self, candidates: Candidates, results: list[dict[str, Any]], host_fingerprint: str
    ) -> None:
        selected, verdicts = self.rerank_candidates(candidates, host_fingerprint)
        no_target_flags = selected.no_target.tolist()
        for index, (result, verdict) in enumerate(zip(results, verdicts, strict=True)):
            result["logits"] = selected.logits[index]
            result["no_target"] = no_target_flags[index]
            if selected.instance_chosen is not None:
                result["instance_chosen"] = selected.instance_chosen[index]
            result["venice"] = verdict


def _build_venice_postprocessor(cfg: CfgNode) -> VenicePostprocessor:
    if not cfg.MODEL.VENICE.WEIGHTS:
        raise InputError(
            "MODEL.VENICE.WEIGHTS is empty. Fit Venice first, and set this key to its file"
        )
    return VenicePostprocessor(cfg.MODEL.VENICE.WEIGHTS)


_build_venice_postprocessor.__name__ = "Venice"  # The registry uses `__name__` as the key.
POSTPROCESSOR_REGISTRY.register(_build_venice_postprocessor)


def get_postprocessor_factory(cfg: CfgNode) -> Callable[[CfgNode], Postprocessor]:
    """Return the registry entry that `MODEL.VENICE.POSTPROCESSOR` names."""
    name = cfg.MODEL.VENICE.POSTPROCESSOR
    if name not in POSTPROCESSOR_REGISTRY:
        raise InputError(
            f"MODEL.VENICE.POSTPROCESSOR: no post-processor is named {name}."
            f"{suggest_name(name, dict(POSTPROCESSOR_REGISTRY))}"
        )
    return POSTPROCESSOR_REGISTRY.get(name)


class _PostprocessorHook:
    """A forward hook that runs a post-processor. Unlike a closure, it can be copied and pickled
    with the model."""

    def __init__(self, model: nn.Module, postprocess: Postprocessor, tap: Tap) -> None:
        self.postprocess = postprocess
        self.tap = tap
        # Computed lazily and reset on every change, as weights are often loaded after attaching.
        self._host_fingerprint = ""
        self._handles = [
            model.register_forward_hook(self),
            model.register_load_state_dict_post_hook(self._reset_fingerprint),
        ]

    def __call__(self, model: nn.Module, args: tuple[object, ...], results: Any) -> Any:
        if model.training:
            self._reset_fingerprint()
            return results
        candidates = self.tap.take()
        if not self._host_fingerprint:
            self._host_fingerprint = fingerprint(model)
        if isinstance(self.tap.adapter, InstancesAdapter):
            return self._select_instances(self.tap.adapter, candidates, results)
        if isinstance(results, MutableMapping):  # One dictionary for the batch, as DeRIS returns.
            sample_results: list[dict[str, Any]] = [{} for _ in range(len(candidates))]
            self.postprocess(candidates, sample_results, self._host_fingerprint)
            for key in sample_results[0]:
                results[key] = [result[key] for result in sample_results]
            return results
        self.postprocess(candidates, results, self._host_fingerprint)
        if isinstance(model, HDC):
            _rebuild_instances(results)
        return results

    def _select_instances(
        self, adapter: InstancesAdapter, candidates: Candidates, results: Sequence[Any]
    ) -> list[Any]:
        """Return `results`, which may be bare `Instances`, with only the selected detections."""
        result_dicts = to_result_dicts(results)
        default_slots = gather_candidates(candidates.objects, candidates.default)
        for result, is_chosen in zip(result_dicts, default_slots, strict=True):
            result["instance_chosen"] = is_chosen
        self.postprocess(candidates, result_dicts, self._host_fingerprint)
        for result in result_dicts:
            adapter.update_result(result)
        if isinstance(results[0], Instances):
            return [result["instances"] for result in result_dicts]
        return result_dicts

    def remove(self) -> None:
        self.tap.remove()
        for handle in self._handles:
            handle.remove()

    def _reset_fingerprint(self, *_: object) -> None:
        self._host_fingerprint = ""


def _rebuild_instances(results: list[dict[str, Any]]) -> None:
    """Make the `instances` of HDC's results match their post-processed masks."""
    for result in results:
        if "instances" in result:
            image_size = result["instances"].image_size
            result["instances"] = build_instances(
                result_from_dict(result), image_size, result["thing_classes"]
            )


def get_postprocessor_hook(model: nn.Module) -> _PostprocessorHook | None:
    """Return the hook that `attach_postprocessor` registered on `model`, if any."""
    for hook in model._forward_hooks.values():
        if isinstance(hook, _PostprocessorHook):
            return hook
    return None


def detach_postprocessor(model: nn.Module) -> nn.Module:
    """Undo `attach_postprocessor`, if it was called on `model`. Returns `model`."""
    hook = get_postprocessor_hook(model)
    if hook is not None:
        hook.remove()
    return model


def attach_postprocessor(
    model: nn.Module, cfg: CfgNode, adapter: Adapter | None = None
) -> nn.Module:
    """Run `MODEL.VENICE.POSTPROCESSOR` on the model's results in evaluation mode.

    Training and the state dict are not affected. A post-processor from an earlier call is replaced.

    Args:
        adapter: maps the outputs of `MODEL.VENICE.TAP`, or else of the model, to `Candidates`.
            By default, the one that `MODEL.VENICE.ADAPTER` names.

    Returns:
        `model`, which is modified in place.
    """
    postprocess = get_postprocessor_factory(cfg)(cfg)
    tap = Tap(model, cfg, adapter)
    detach_postprocessor(model)
    _PostprocessorHook(model, postprocess, tap)  # Registers itself on `model`.
    return model
