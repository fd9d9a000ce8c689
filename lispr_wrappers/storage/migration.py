"""Reads what was saved in format 1 as format 2."""

import math
from collections.abc import Mapping
from typing import Any

from lispr_wrappers.predictor.weights import Weights, add_prefix, select_prefix

FULL_MARGIN_STEPS = 10_000  # In format 1, a margin shrank with the square root of the steps after these.


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without guidance and the check of observations, and with ε-greedy exploration for bursts."""
    upgraded = {name: value for name, value in settings.items() if name != "guidance"} | {"checks_observations": False}
    if (exploration := settings["exploration"]) and exploration["kind"] == "bursts":
        # The same share of steps goes to the learner whatever the gate says.
        epsilon = min(2 * exploration["share"] * exploration["epsilon"], 1)
        upgraded["exploration"] = {"kind": "epsilon_greedy", "epsilon": epsilon}
    return upgraded


def upgrade_weights(weights: Weights) -> Weights:
    """Without the learned caution."""
    return {name: array for name, array in weights.items() if not name.endswith("scales/caution")}


def upgrade_agent(manifest: Mapping[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """An agent of format 1, whose margin and caution are fixed where training had left them."""
    info, predictor = manifest["info"], "success" if manifest["learner"] is None else "gate"
    settings = upgrade_settings(info["settings"])
    if (threshold := settings["threshold"])["kind"] == "main_value":
        margin = threshold["margin"] / max(info["steps"] / FULL_MARGIN_STEPS, 1) ** 0.5
        caution = min(threshold["caution"], float(weights[f"{predictor}/scales/caution"][0]))
        settings["threshold"] = threshold | {"margin": margin, "caution": caution}
    return {**manifest, "info": info | {"settings": settings}}, upgrade_weights(weights)


def _upgrade_evidence(progress: Mapping[str, Any], alpha: float) -> dict[str, Any]:
    """The log of trials. The main policy keeps its pairs and threshold, and later trials get a new error budget."""
    log, promoted = progress["evidence"], []
    if progress["best"] is not None:
        returns = log["best_returns"]
        pairs = [
            {
                "policy": [[value] for value in returns[: len(source)]],
                "source": [[value] for value in source[: len(returns)]],
            }
            for source in log["source_returns"]
        ]
        steps, threshold = progress["best"]["info"]["steps"], -math.log(alpha)
        promoted.append({"steps": steps, "pairs": pairs, "log_threshold": threshold, "pair_limit": len(returns)})
    return {
        "first_seed": log["first_seed"],
        "round_count": max(map(len, log["source_returns"])),
        "verdicts": log["verdicts"],
        "promoted": promoted,
        "risk_log": {
            "source_returns": log["source_returns"][0],
            "negated_returns": [[0, -value] for value in log["extremes"][:1]],
        },
        "episode_count": progress["episodes"],
        "training_episode_count": progress["ledger"]["mixed_episodes"],
    }


def upgrade_checkpoint(manifest: Mapping[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """A checkpoint of format 1, as `save_checkpoint` would write it now."""
    old, policies = manifest["progress"], {}
    if old["best"] is not None:
        steps, best_weights = old["best"]["info"]["steps"], select_prefix("best", weights)
        policies[str(steps)], _ = upgrade_agent(old["best"], best_weights)
        weights = weights | add_prefix(f"policy{steps}", best_weights)
    progress = old | {
        "evidence": _upgrade_evidence(old, (manifest["evidence"] or {"alpha": 0.05})["alpha"]),
        "policies": policies,
        "task_digest": None,
        "is_continuing": False,
        "run_id": f"format-1-{old['evidence']['first_seed']}",
        "fingerprint": None,
        "steps": int(weights["store/added"]),
        "logged_steps": 0,
        "unbudgeted_steps": old["evidence"]["steps"],
        "taught_since": None,
    }
    upgraded = {**manifest, "settings": upgrade_settings(manifest["settings"]), "progress": progress}
    return upgraded, upgrade_weights(weights) | {"store/training_count": weights["store/added"]}
