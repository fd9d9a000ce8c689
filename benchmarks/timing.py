"""Processor time of each command and Python entry point, on a small input and on one ten times as large.

python benchmarks/timing.py
"""

import contextlib
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN

import lispr_wrappers as lispr
from lispr_wrappers.envs.classic import overeager_swing_up, timid_swing_up
from lispr_wrappers.recipes.recipe import use_threads
from lispr_wrappers.storage.tables import format_markdown_table

SOURCE = "lispr_wrappers.envs.classic:overeager_swing_up"
RECIPE = f"env: Pendulum-v1\nsource: {SOURCE}\nalgo: PPO\nsteps: 1\n"
# Each with the small value of N, if it has one.
COMMANDS = {
    "--help": None,
    "zoo list": None,
    "train recipe.yaml --out runN --episodes 2 --steps N": 2048,
    "evaluate pendulum --episodes N": 10,
    "report pendulum --episodes N": 10,
    f"report --env Pendulum-v1 --source {SOURCE} --episodes 10 --steps N": 2000,
    "enjoy pendulum --video out.mp4 --episodes N": 1,
    "export pendulum": None,
    "bench paper/multiroom --out benchN --workers 1 --seeds N": 1,
    "lifelong jumpstart --steps N": 100,
    "lifelong maxqinit --learner r-max --init maxqinit --seeds 1 --workers 1 --tasks N": 10,
}
Calls = Iterator[tuple[str, int, Callable[[], object]]]


def measure_seconds(call: Callable[[], object]) -> float:
    def get_cpu_time() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start_time = get_cpu_time()
    call()
    return get_cpu_time() - start_time


def run_command(command: str) -> None:
    result = subprocess.run_command(
        [sys.executable, "-m", "lispr_wrappers", *shlex.split(command)], capture_output=True
    )
    if result.returncode not in (0, 3):  # Few episodes can leave a verdict undecided.
        raise RuntimeError(result.stderr.decode())


def list_command_calls(scale: int) -> Calls:
    for command, size in COMMANDS.items():
        if size or scale == 1:
            count, shown = scale * (size or 0), command.replace(SOURCE, "...")
            yield f"lispr {shown}", count, partial(run_command, command.replace("N", str(count)))


def list_agent_calls(scale: int) -> Calls:
    policy, rng, rows = lispr.open_agent("pendulum").policy, np.random.default_rng(0), 1000 * scale
    observations = rng.uniform(-1, 1, (rows, 3)).astype(np.float32)
    yield "predict, a batch of N", rows, partial(policy.predict, observations)
    yield "success, a batch of N", rows, partial(policy.success, observations, observations[:, :1])
    yield "evaluate, N episodes", 2 * scale, partial(lispr.evaluate, policy, gym.make("Pendulum-v1"), 2 * scale)
    yield "Comparison.judge, N pairs", rows, partial(lispr.Comparison().judge, *rng.normal(size=(2, rows)).tolist())
    yield "survey, N steps", rows, partial(lispr.survey, gym.make("Pendulum-v1"), overeager_swing_up, rows)

    def make_wrapped_env() -> gym.Env:
        return lispr.StudentWrapper(gym.make("Acrobot-v1"), timid_swing_up)

    def make_learner(width: int, steps: int) -> DQN:
        return DQN("MlpPolicy", make_wrapped_env(), buffer_size=steps, policy_kwargs={"net_arch": [width, 64]}, seed=0)

    model, callback = make_learner(64, rows), lispr.SuccessPredictorCallback()
    yield "DQN.learn, N steps", rows, partial(model.learn, rows, callback)
    yield "save_checkpoint, after N steps", rows, partial(lispr.save_checkpoint, "checkpoint", callback)
    yield "load_checkpoint, the same", rows, partial(lispr.load_checkpoint, "checkpoint", DQN, make_wrapped_env())
    yield "max_q_init, N updates", rows // 10, partial(lispr.max_q_init, make_learner(64, 9), [model], None, rows // 10)
    width, callback = 1000 * scale, lispr.SuccessPredictorCallback()
    make_learner(width, 9).learn(1, callback)
    yield "save, a layer of N units", width, partial(callback.latest_policy.save, "agent")
    yield "load, the same", width, partial(lispr.MainPolicy.load, "agent", timid_swing_up)
    yield "export_onnx, the same", width, partial(lispr.export_onnx, callback.latest_policy, "agent.onnx")


def list_tabular_calls(scale: int) -> Calls:
    side = round(10 * scale**0.5)
    maps = [
        ["S" + "F" * (side - 1), *["F" * side] * (side - 2), "F" * goal + "G".ljust(side - goal, "F")]
        for goal in range(3)
    ]
    lakes = [gym.make("FrozenLake-v1", desc=desc, is_slippery=False) for desc in maps]
    yield "TaskDistribution, N states", side**2, partial(lispr.TaskDistribution, lakes)
    tasks = lispr.TaskDistribution(lakes)
    yield "jumpstart_returns, N states", side**2, partial(lispr.jumpstart_returns, tasks)
    lifetime = lispr.Lifetime(tasks=scale)
    yield "live, N tasks", scale, partial(lispr.live, lispr.world_tasks("tight"), lifetime=lifetime)
    agent = lispr.TabularLispr(lispr.QLambda(tasks.tasks[0]), [1] * side**2, lispr.Settings())
    yield "train_table, N steps", 10_000 * scale, partial(list, lispr.train_table(agent, 10_000 * scale, 100))


def main() -> None:
    use_threads(1)
    rows: dict[str, dict[str, object]] = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("recipe.yaml").write_text(RECIPE, encoding="utf-8")
        for _, _, call in list_agent_calls(1):  # Imports are in the commands' times alone.
            call()
        for group in (list_command_calls, list_agent_calls, list_tabular_calls):
            for scale, column in ((1, "seconds"), (10, "with 10 N")):
                for name, size, call in group(scale):
                    row = rows.setdefault(name, {"what": name, "N": size or None, "seconds": None, "with 10 N": None})
                    row[column] = f"{measure_seconds(call):.2g}"
    print(format_markdown_table(list(rows.values())))


if __name__ == "__main__":
    main()
