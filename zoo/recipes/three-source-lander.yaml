# Two sources that fail on opposite sides, and one of no use.
env: LunarLanderContinuous-v3
source:
  - lispr_wrappers.envs.lander:stalls_left
  - lispr_wrappers.envs.lander:stalls_right
  - lispr_wrappers.envs.lander:contradictory
algo: SAC
steps: 45_000
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
