# A network that walks on flat ground, taken to the course with ladders, stumps and pits (Graves et al.).
env: lispr/WalkerHardcore-v0
source: lispr_wrappers.envs.walker:flat_ground
algo: SAC
steps: 200_000
n_envs: 4
evaluation_envs: 50
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 3
  gamma: 0.98
  learning_starts: 500
  buffer_size: 200_000
  policy_kwargs: {net_arch: [128, 128], optimizer_kwargs: {fused: true}}
