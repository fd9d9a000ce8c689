"""A main policy as one ONNX graph: learner, G and gate. `docs/files.md` lists its inputs and outputs.

The graph makes one deterministic decision, which equals that of `predict` up to rounding. Its tensors are float32,
int64 or bool. Its metadata has `env`, `source`, `steps`, `verdict`, `max_deviation` and `omitted`. A policy class with
its own `predict` is refused.
"""

import copy
import dataclasses
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from lispr_wrappers.gating.gate import select_best_source, take_own_success, take_primal
from lispr_wrappers.gating.thresholds import average_members
from lispr_wrappers.policies.agent import Agent, AgentInfo
from lispr_wrappers.policies.gated_learner import OptionState
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.publishing.traced import Traced, Tracing, to_tensor
from lispr_wrappers.safety.verdict import Verdict
from lispr_wrappers.sb3.learner import LearnerState
from lispr_wrappers.storage.archive import write_file

OPSET = 18
OMITS_SAFETY_CHECK = (
    "An ONNX graph cannot hold is_safe. Where the output source_acted is false, apply the check to the output action, "
    "and run the source's action if it fails."
)
LSTM_STATES = "lstm_hidden", "lstm_cell"
NO_START = np.zeros(1, bool)  # A state of zeros is the start of an episode, so the graph needs no other sign of one.


class Decision(torch.nn.Module):
    """One step of a main policy, for a batch of one.

    Attributes:
        examples: Zeros for each input, by name.
        states: The inputs that are the previous step's outputs.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.info, self.predictor, self.gated = agent
        observations, space = self.predictor.observations, self.predictor.actions.space
        self._leaves = [f"observation.{key}" for key in observations.keys] if observations.keys else ["observation"]
        leaves = [np.zeros((1, *leaf.shape), leaf.dtype) for leaf in observations.leaves]
        pool_actions = np.zeros((1, self.predictor.sources, *space.shape), space.dtype)
        self.examples = dict(zip(self._leaves, leaves, strict=True)) | {"source_actions": pool_actions}
        self.states: dict[str, np.ndarray] = {}
        if self.gated is not None:
            learner = self.gated.learner
            self.networks = torch.nn.ModuleList([learner.policy, *self.gated.gate.networks])
            if learner.takes_masks:
                width = spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
                self.examples["action_masks"] = np.zeros((1, width), bool)
            inputs = self.gated.gate.encode(self.gated.gate.read_input(tuple(leaves), pool_actions))
            _, memory = learner.propose(inputs, None, ~NO_START, True, None)
            self.states = {name: np.zeros_like(part) for name, part in _name_state_arrays(memory).items()}
            if self.gated.gate.settings.dwell > 1:
                self.states["held"] = np.zeros(1, int)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs: dict[str, Any] = dict(zip(self.examples | self.states, map(Traced, tensors), strict=True))
        leaves, pool_actions = tuple(inputs[name] for name in self._leaves), inputs["source_actions"]
        with Tracing():
            is_finite = abs(pool_actions) < np.inf
            is_valid = is_finite.reshape(1, -1).all(axis=1)
            if isinstance(space := self.predictor.actions.space, spaces.Box):
                # Python raises on a source's NaN. A graph cannot, so it gives the action of least magnitude.
                pool_actions = np.where(is_finite, pool_actions, 0)
                pool_actions = np.minimum(np.maximum(pool_actions, space.low), space.high)
            success = take_own_success(self.predictor.estimate(leaves, list(pool_actions.swapaxes(0, 1))))
            # The highest G, but unlike a maximum it passes over a source whose estimate is broken.
            best = average_members(take_primal(success, select_best_source(success, np.zeros(self.predictor.sources))))
            if self.gated is None:
                return tuple(map(to_tensor, (pool_actions[:, self.info.fallback_source], ~NO_START, best, is_valid)))
            stacks = {int(name.removeprefix("frames")): inputs[name] for name in inputs if name.startswith("frames")}
            memory = LearnerState(stacks, tuple(inputs[name] for name in LSTM_STATES if name in inputs))
            state = OptionState(memory, inputs.get("held", np.zeros(1, int)), NO_START)
            action, state = self.gated.choose(leaves, pool_actions, state, NO_START, True, inputs.get("action_masks"))
            # A learner that was trained on segments is reset after the initiation set.
            parts = _name_state_arrays(state.learner).items()
            next_states = {name: np.where(state.between_segments, 0, part) for name, part in parts}
            next_states["held"] = state.dwell_counts
            outputs = action, state.dwell_counts > 0, best, is_valid, *(next_states[name] for name in self.states)
            return tuple(map(to_tensor, outputs))


def _name_state_arrays(memory: LearnerState) -> dict[str, np.ndarray]:
    named = {f"frames{index}": stack for index, stack in memory.stacks.items()}
    return named | dict(zip(LSTM_STATES, memory.recurrent or (), strict=False))


@contextmanager
def _export_context() -> Iterator[None]:
    """Distributions check their values, which a graph cannot, and the exporter logs messages for torch's developers."""
    validates, logger = torch.distributions.Distribution._validate_args, logging.getLogger("torch.onnx")
    level = logger.level
    torch.distributions.Distribution.set_default_validate_args(False)
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
        logger.setLevel(level)


def _describe_agent(info: AgentInfo, omitted: list[str]) -> dict[str, str]:
    """The graph's metadata. The env's arguments are left out, since they can hold credentials."""
    verdict = Verdict.model_validate(info.evaluation["verdict"]) if info.evaluation else info.evidence
    return {
        "env": info.env_id or "",
        "source": info.source_name,
        "steps": str(info.steps),
        "verdict": str(verdict or "untested"),
        "max_deviation": json.dumps(info.settings.max_deviation),
        "omitted": json.dumps(omitted),
    }


def export_onnx(policy: MainPolicy | Agent, path: str | Path) -> dict[str, list[str]]:
    """Write all of a main policy but its source and `is_safe` as an ONNX file, with its verdict as metadata.

    Returns:
        The names of the `inputs` and `outputs`, and under `omitted` those of the limits that the caller must apply.
    """
    try:
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError as error:
        raise ValueError("An ONNX export needs the extra: pip install 'lispr-wrappers[onnx]'") from error
    if policy.learner is not None and not policy.learner.learner.has_stock_predict:
        raise ValueError(f"{type(policy.learner.learner.policy).__name__} has its own predict, which cannot be traced.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"There is no directory {Path(path).parent} to write {Path(path).name} in.")
    # A copy, since tracing leaves fake tensors in the networks.
    learner = policy.learner and dataclasses.replace(policy.learner, is_safe=None)
    decision = Decision(copy.deepcopy(Agent(policy.info, policy.predictor, learner))).eval()
    omitted = ["is_safe"] if policy.info.settings.has_safety_check and learner else []
    if omitted:
        warnings.warn(OMITS_SAFETY_CHECK, stacklevel=2)
    inputs = decision.examples | decision.states
    outputs = ["action", "source_acted", "success", "source_valid", *(f"next_{name}" for name in decision.states)]
    with _export_context():
        traced = torch.export.export(decision, tuple(map(to_tensor, inputs.values())), strict=False)
        program = torch.onnx.export(
            traced, input_names=list(inputs), output_names=outputs, opset_version=OPSET, dynamo=True, verbose=False
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces, with the paths of this machine.
    program.model.metadata_props.update(_describe_agent(policy.info, omitted))
    write_file(Path(path), lambda file: file.write_bytes(program.model_proto.SerializeToString()))
    return {"inputs": list(inputs), "outputs": outputs, "omitted": omitted}
