"""Adapter for a `torch.nn.Module`."""

import copy
import inspect
from typing import Any

import numpy as np
import torch

from lispr_wrappers.sources.isolation.copying import DetachingCopyMode
from lispr_wrappers.sources.signatures import is_policy
from lispr_wrappers.sources.source import Source

INPUT_FORMATS = "observation", "tensor", "batch"


class TorchController:
    """Calls a module under `no_grad`, with its input in the first of `INPUT_FORMATS` that it accepts.

    The module is copied and put in eval mode when the source is frozen.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.input_format: str | None = None

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)

    def __getattr__(self, name: str) -> Any:
        if name not in ("reset", "executed"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def _convert(self, observation: Any, input_format: str) -> Any:
        if input_format == "observation":
            return observation
        if isinstance(observation, dict):
            return {key: self._convert(value, input_format) for key, value in observation.items()}
        parameter = next(self.module.parameters(), torch.empty(0))
        tensor = torch.as_tensor(np.array(observation), device=parameter.device)
        if tensor.ndim or tensor.is_floating_point():  # A Discrete observation stays an index.
            tensor = tensor.to(parameter.dtype)
        return tensor[None] if input_format == "batch" else tensor

    def _detect_input_format(self, observation: Any, keywords: dict[str, Any]) -> str:
        failures = []
        for input_format in INPUT_FORMATS:
            with DetachingCopyMode():
                module = copy.deepcopy(self.module)  # A trial call must not advance a recurrent module's state.
            trial_keywords = keywords | ({"rng": copy.deepcopy(keywords["rng"])} if "rng" in keywords else {})
            try:
                module(self._convert(copy.deepcopy(observation), input_format), **trial_keywords)
            except (TypeError, AttributeError, RuntimeError, ValueError, IndexError) as error:
                failures.append(f"as {input_format}: {str(error).partition(chr(10))[0]}")
            else:
                return input_format
        raise ValueError(f"the module rejects its input {'; '.join(failures)}")

    def __call__(self, observation: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            self.input_format = self.input_format or self._detect_input_format(observation, keywords)
            return self.module(self._convert(observation, self.input_format), **keywords)


def adapt_torch_module(source: Source) -> Any:
    """The controller for a module, or `None` for any other source."""
    module = source.controller
    if not isinstance(module, torch.nn.Module) or is_policy(module):
        return None
    has_forward = getattr(module.forward, "__func__", None) is not torch.nn.Module.forward
    return TorchController(module) if has_forward else getattr(module, "predict", None)
