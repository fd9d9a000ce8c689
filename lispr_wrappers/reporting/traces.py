"""Episodes step by step, with G and the returns that followed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter

from lispr_wrappers.evaluation.rollouts import Chooser, Outcome, Step, open_independent_envs, play_seeds
from lispr_wrappers.gating.thresholds import VALUE
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.recipes.saved import LoadedAgent
from lispr_wrappers.reporting.variables import is_plottable
from lispr_wrappers.spaces.observations import Leaves

# In the second half of a truncated episode, a return counts only if G's weight in it is this low.
MAX_BOOTSTRAP_WEIGHT = 0.05
BATCH_SIZE = 512
MAX_INFO_SIZE = 8  # Larger arrays in `info` are data, not metrics.


class Trace(NamedTuple):
    """One episode. Each array has one row for each step.

    Attributes:
        episode_id: The seed, or the index of a logged episode.
        states: The flattened observation, without images.
        actions: The flattened action that ran.
        source_actions: The source's flattened action in the same state.
        success: G of the state and the action that ran, or in a log the source's action.
        returns: The discounted return from each step. After a truncation it bootstraps from G at the last step, and is
            NaN where that term would weigh too much.
        infos: The finite values of each numeric `info` entry, in the order of the steps that had it.
    """

    episode_id: int
    outcome: Outcome
    states: np.ndarray
    actions: np.ndarray
    source_actions: np.ndarray
    source_acted: np.ndarray
    rewards: np.ndarray
    success: np.ndarray
    returns: np.ndarray
    infos: dict[str, np.ndarray]


def concatenate_field(traces: Sequence[Trace], field: str) -> np.ndarray:
    """One array field of all traces."""
    return np.concatenate([getattr(trace, field) for trace in traces])


def _flatten_rows(batch: Any) -> np.ndarray:
    return np.reshape(batch, (len(batch), -1)).astype(np.float64)


def _flatten_info(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_info(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, list | tuple | np.ndarray):
        items = value.ravel() if isinstance(value, np.ndarray) else value
        for index, item in enumerate(items if len(items) <= MAX_INFO_SIZE else ()):
            yield from _flatten_info(name if len(items) == 1 else f"{name}[{index}]", item)
    elif isinstance(value, int | float | np.integer | np.floating | np.bool_) and np.isfinite(float(value)):
        yield name, float(value)


def _compute_columns(
    policy: MainPolicy, leaves: Leaves, actions: np.ndarray, rewards: np.ndarray, terminated: bool, sources: Any
) -> dict[str, np.ndarray]:
    """The fields of a `Trace` that follow from its steps. `success` is the maximum over the index `sources`."""
    predictor, gamma, length = policy.predictor, policy.info.gamma, len(rewards)
    spaces = predictor.observations.leaves
    vectors = [_flatten_rows(leaf) for leaf, space in zip(leaves, spaces, strict=True) if is_plottable(space)]
    success = []
    for start in range(0, length, BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        values = predictor.estimate(tuple(leaf[rows] for leaf in leaves), [actions[rows]])
        success.append(values[:VALUE, 0].mean(axis=1)[sources].max(axis=0))
    estimates = np.concatenate(success)
    terms = rewards if terminated else np.append(rewards[:-1], estimates[-1])
    returns = lfilter([1], [1, -gamma], terms[::-1])[::-1]
    if not terminated:
        steps = np.arange(length)
        returns[(steps >= length // 2) & (gamma ** steps[::-1] > MAX_BOOTSTRAP_WEIGHT)] = np.nan
    states = np.hstack([np.zeros((length, 0)), *vectors], dtype=np.float32)
    return {"states": states, "rewards": rewards, "success": estimates, "returns": returns}


def record_traces(agent: LoadedAgent, seeds: range, chooser: Chooser | int) -> list[Trace]:
    """Runs the main policy's learner with its gate, or the source with that index alone."""
    policy, sources = agent.policy, [chooser] if isinstance(chooser, int) else slice(None)
    pending_steps: dict[int, list[Step]] = defaultdict(list)
    pending_infos: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    fields: dict[int, dict[str, Any]] = {}

    def record_step(step: Step) -> None:
        pending_steps[step.seed].append(step._replace(info={}))
        for name, value in _flatten_info("", step.info):  # Now, since an env may reuse its dict.
            pending_infos[step.seed][name].append(value)
        if not step.ended:
            return
        steps = pending_steps.pop(step.seed)  # Images are released at the end of each episode.
        leaves: Leaves = tuple(map(np.concatenate, zip(*(item.leaves for item in steps), strict=True)))
        actions, rewards = np.array([item.action for item in steps]), np.array([item.reward for item in steps])
        fields[step.seed] = _compute_columns(policy, leaves, actions, rewards, step.terminated, sources) | {
            "actions": _flatten_rows(actions),
            "source_actions": _flatten_rows([item.source_action for item in steps]),
            "source_acted": np.array([item.source_acted for item in steps]),
            "infos": {name: np.array(values) for name, values in pending_infos.pop(step.seed, {}).items()},
        }

    with open_independent_envs(agent.make_env) as env:
        arguments = agent.envs, policy.check_env, record_step, policy.block_steps
        outcomes = play_seeds(env, seeds, policy.sources, chooser, *arguments)
    return [Trace(seed, outcome, **fields[seed]) for seed, outcome in zip(seeds, outcomes, strict=True)]


def split_transitions(policy: MainPolicy, transitions: np.ndarray) -> list[Trace]:
    """One trace for each episode in the records of `to_transitions`."""
    traces = []
    for index, rows in enumerate(np.split(transitions, np.flatnonzero(~transitions["continues"])[1:])):
        leaves = policy.predictor.observations.gather(rows["observation"], np.arange(len(rows)))
        source_actions, source_acted = rows["source_actions"][:, 0], rows["source_acted"]
        fields: dict[str, Any] = _compute_columns(
            policy, leaves, source_actions, rows["reward"], rows["terminated"][-1], [0]
        )
        fields |= {"actions": _flatten_rows(rows["action"]), "source_actions": _flatten_rows(source_actions)}
        outcome = Outcome(float(rows["reward"].sum()), len(rows), int(source_acted.sum()), {})
        traces.append(Trace(index, outcome, source_acted=source_acted, infos={}, **fields))
    return traces
