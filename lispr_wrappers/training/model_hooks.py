"""Records when a model's policy runs, and sends its gate to wrappers in worker processes that wait for one."""

import gc
import multiprocessing
import weakref
from functools import partial
from typing import Any

import cloudpickle
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv

from lispr_wrappers.wrappers.acting_models import CLOCK, WAITING_WORKERS, ModelState, describe_task

UNREACHABLE_WRAPPER = (
    "This model acts in a wrapper in another process, which has no gate, so it would see other inputs than in "
    "training. Use SubprocVecEnv or DummyVecEnv, or evaluate lispr.latest_policy on the plain env."
)

# A copy of a policy keeps the hook, but is not listed here.
_WATCHED_MODULES: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[ModelState]] = weakref.WeakKeyDictionary()


def find_instances(base: type) -> list[Any]:
    """The live instances of a class and of its subclasses, for SB3 objects that nothing passes to this package."""
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]


def add_policy_hooks(policy: torch.nn.Module, state: ModelState) -> None:
    """Have every call of the policy update `state.called_at`."""
    for module in policy.modules():
        if isinstance(module, BaseFeaturesExtractor):
            if module not in _WATCHED_MODULES:
                module.register_forward_pre_hook(_record_call)
            _WATCHED_MODULES[module] = weakref.ref(state)


def _record_call(module: torch.nn.Module, inputs: Any) -> None:
    if (reference := _WATCHED_MODULES.get(module)) and (state := reference()):
        state.called_at = next(CLOCK)
        if WAITING_WORKERS:
            _send_gate(state)


def _send_gate(state: ModelState) -> None:
    """Send the gate to the vector env of the worker that returned the latest observation."""
    workers = dict(WAITING_WORKERS)
    WAITING_WORKERS.clear()
    process_id, has_gate = list(workers.items())[-1]
    if process_id not in [process.pid for process in multiprocessing.active_children()]:
        return
    for env in find_instances(SubprocVecEnv):
        process_ids = [process.pid for process in env.processes]
        if process_id in process_ids and not env.waiting:
            if has_gate and not workers.keys() <= set(process_ids):  # Several envs are stepped in turn.
                return
            indices = [index for index, worker_id in enumerate(process_ids) if worker_id in workers]
            descriptions = env.env_method("lispr_describe", indices=indices)
            for description in descriptions:
                state.check_wrapper(description)
            if all(describe_task(description) == state.task for description in descriptions):
                load_learner = partial(cloudpickle.loads, cloudpickle.dumps(state.freeze_learner()))
                env.env_method("lispr_apply_gate", state.make_snapshot(), load_learner, indices=indices)
            return
    if state.task[0].extends_spaces and not has_gate:
        raise RuntimeError(UNREACHABLE_WRAPPER)
