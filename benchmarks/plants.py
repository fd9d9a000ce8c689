"""Trains a suite task from logs of its source, or with no resets, and prints a table row for each seed.

python benchmarks/plants.py logs suite/quadruple-tank 6000 100 101 102
python benchmarks/plants.py no-resets suite/inventory 12000 100 101 102 --block-steps 40
"""

import argparse

import numpy as np

from lispr_wrappers import Evidence, MainPolicy, Recipe, SuccessPredictorCallback
from lispr_wrappers.benchmark.fast_sac import accelerate
from lispr_wrappers.evaluation.rollouts import make_env_runners, play_seeds
from lispr_wrappers.recipes.recipe import use_threads

LOGGED_EPISODE_COUNT, FIRST_LOGGED_SEED, EVALUATION_COUNT, EPISODE_COUNT = 200, 50_000, 10, 30


def record_logs(recipe: Recipe) -> dict[str, np.ndarray]:
    """Episodes of the source alone."""
    runner, rows = make_env_runners([recipe.make_env()], recipe.make_sources())[0], []
    for seed in range(FIRST_LOGGED_SEED, FIRST_LOGGED_SEED + LOGGED_EPISODE_COUNT):
        runner.reset(seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, action = runner.leaves[0][0], runner.source_actions[0]
            reward, terminated, truncated, _ = runner.step(action)
            rows.append((observation, action, reward, runner.leaves[0][0], terminated, truncated))
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def score_policy(policy: MainPolicy, recipe: Recipe) -> float:
    """The mean return in ordinary episodes, whatever it was trained on."""
    seeds, chooser = range(10_000, 10_000 + EPISODE_COUNT), policy.learner or 0
    outcomes = play_seeds(recipe.make_env, seeds, policy.sources, chooser, EPISODE_COUNT)
    return float(np.mean([outcome.total for outcome in outcomes]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["logs", "no-resets"])
    parser.add_argument("task")
    parser.add_argument("steps", type=int)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--block-steps", type=int)
    arguments = parser.parse_args()
    use_threads(1)
    for seed in arguments.seeds:
        recipe, has_logs = Recipe.load(arguments.task, seed=seed), arguments.mode == "logs"
        trained = recipe if has_logs else recipe.changed({"env_kwargs": {"max_episode_steps": -1}})
        model = trained.make_model(trained.make_training_env())
        evidence, curves = Evidence(block_steps=arguments.block_steps), []
        lispr = SuccessPredictorCallback(evidence, logs=record_logs(recipe) if has_logs else None)
        accelerate(model)
        for _ in range(EVALUATION_COUNT if has_logs else 1):
            model.learn(arguments.steps // (EVALUATION_COUNT if has_logs else 1), lispr, reset_num_timesteps=False)
            curves.append([score_policy(policy, recipe) for policy in (lispr.latest_policy, lispr.main_policy)])
        latest, main_returns = (" ".join(f"{value:.4g}" for value in curve) for curve in zip(*curves, strict=True))
        print(
            f"| {seed} | {latest} | {main_returns} | {lispr.diagnosis or lispr.main_policy.info.evidence} |", flush=True
        )


if __name__ == "__main__":
    main()
