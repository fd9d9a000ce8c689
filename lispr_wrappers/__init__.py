"""Improve a controller that mostly works with an unmodified Stable-Baselines3 agent."""

import lazy_loader

from lispr_wrappers.envs.registration import register_envs

# Names load on first use, from the list in __init__.pyi, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_envs()
