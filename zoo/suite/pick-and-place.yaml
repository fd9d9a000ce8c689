# Contacts and a sparse reward, under a script with a miscalibrated sensor.
env: lispr/PickAndPlace-v0
source: lispr_wrappers.envs.robots:miscalibrated_pick_and_place
algo: SAC
steps: 40_000
solved: -12
info_keys: [is_success]
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
methods:
  lispr:
