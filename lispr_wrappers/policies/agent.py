"""A saved agent: a JSON manifest and safetensors weights.

`manifest.json` holds the format and package versions, the spaces, the env's id and arguments, the settings, the
verdicts, the sources' names and fingerprint, the learner's architecture and SHA-256 hashes. The weights file holds the
latest G, and the tested gate, learner and normalisation. In `custom_objects`, two classes of the same name are
`Name#1` and `Name#2`, in their order in `policy_kwargs`.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.policies.gated_learner import GatedLearner
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.predictor.weights import Weights, add_prefix, select_prefix
from lispr_wrappers.safety.verdict import Comparison, Verdict
from lispr_wrappers.sb3.learner import FrozenLearner
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.storage.archive import WEIGHTS, read_archive, report_malformed_manifest, write_archive
from lispr_wrappers.storage.migration import upgrade_agent
from lispr_wrappers.storage.serialization import space_from_json, space_to_json
from lispr_wrappers.teacher.gate import make_gate

KIND = "agent"
PACKAGES = ("lispr-wrappers", "gymnasium", "stable-baselines3", "sb3-contrib", "torch", "numpy")


class AgentInfo(BaseModel):
    """Where a main policy came from.

    Attributes:
        settings: The wrapper's threshold, exploration and limits.
        gamma: The discount of G.
        env_id: The env's registered name, if it has one.
        env_kwargs: Its arguments, or `None` if it has wrappers or arguments that plain data cannot rebuild.
        source_name: The names of the sources that it was trained with.
        steps: The environment steps that had shaped the learner.
        evidence: The verdict from training that made it the main policy, if there is one.
        comparison: How it was tested, which `evaluate` takes as its default.
        fallback_source: The index of the source that acts if there is no learner: the best in training.
        run_id: The id of the training run.
        fingerprint: The behaviour of its sources, which `MainPolicy.load` checks.
        recipe: For `lispr train`, the recipe.
        evaluation: For `lispr train`, the scores on new episodes.
        seed_returns: For a zoo agent, the mean return of each training seed that it is the median of.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    settings: Settings
    gamma: float
    env_id: str | None
    env_kwargs: dict[str, Any] | None
    source_name: str
    steps: int
    evidence: Verdict | None = None
    comparison: Comparison | None = None
    fallback_source: int = Field(default=0, ge=0)
    run_id: str | None = None
    fingerprint: Any = None
    recipe: dict[str, Any] | None = None
    evaluation: dict[str, Any] | None = None
    seed_returns: dict[int, float] | None = None


class Agent(NamedTuple):
    """All of a main policy that can be saved, which is all but its source."""

    info: AgentInfo
    predictor: SuccessPredictor
    learner: GatedLearner | None


def describe_agent(agent: Agent) -> tuple[dict[str, Any], Weights]:
    """An agent as plain data and arrays."""
    info, predictor, gated = agent
    manifest = {
        "info": info.model_dump(mode="json"),
        "observation_space": space_to_json(predictor.observations.space),
        "action_space": space_to_json(predictor.actions.space),
        "sources": predictor.sources,
        "learner": None,
        "versions": {package: version(package) for package in PACKAGES},
    }
    weights = add_prefix("success", predictor.read())
    if gated is not None:
        description, learner_weights = gated.learner.describe()
        manifest["learner"] = description | {"segments": gated.segments}
        weights |= add_prefix("learner", learner_weights) | add_prefix("gate", gated.gate.read())
    return manifest, weights


def rebuild_agent(manifest: Mapping[str, Any], weights: Weights, custom_objects: Mapping[str, Any]) -> Agent:
    """The inverse of `describe_agent`."""
    info = AgentInfo.model_validate(manifest["info"])
    observations = Observations(space_from_json(manifest["observation_space"]))
    actions = info.settings.make_actions(space_from_json(manifest["action_space"]))

    make_predictor = partial(SuccessPredictor, observations, actions, info.settings.members, manifest.get("sources", 1))
    gated = None
    if (description := manifest["learner"]) is not None:
        gate, learner_weights = make_gate(info.settings, make_predictor()), select_prefix("learner", weights)
        gate.write(select_prefix("gate", weights))
        gate.steps = info.steps
        learner = FrozenLearner.from_description(
            gate.learner_observations, description, learner_weights, custom_objects
        )
        gated = GatedLearner(learner, gate, description["segments"])
    return Agent(info, make_predictor().write(select_prefix("success", weights)), gated)


def save_agent(path: str | Path, agent: Agent, overwrite: bool = False) -> None:
    """Save atomically. An agent of another run is replaced only with `overwrite`."""
    manifest, weights = describe_agent(agent)
    content = safetensors.numpy.save(weights)
    owner = agent.info.run_id or hashlib.sha256(content).hexdigest()  # Format 1 has no run_id.
    write_archive(path, KIND, manifest, {WEIGHTS: lambda file: file.write_bytes(content)}, owner, overwrite)


def read_agent(path: str | Path) -> tuple[dict[str, Any], Weights]:
    """A saved agent's manifest and weights, in the present format."""
    manifest, paths = read_archive(path, KIND)
    with report_malformed_manifest(path):
        weights = safetensors.numpy.load_file(paths[WEIGHTS])
        return upgrade_agent(manifest, weights) if manifest["format_version"] == 1 else (manifest, weights)


def load_agent(path: str | Path, custom_objects: Mapping[str, Any]) -> Agent:
    """Loads, running no code from the directory."""
    with report_malformed_manifest(path):
        return rebuild_agent(*read_agent(path), custom_objects)
