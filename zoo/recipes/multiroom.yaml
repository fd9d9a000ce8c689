# A policy for two rooms, carried into four (Graves et al.).
env: lispr/MultiRoom-v0
source: lispr_wrappers.envs.multiroom:two_room_policy
algo: DQN
steps: 25_000
evaluation_envs: 25
hyperparameters:
  learning_rate: 1e-3
  gamma: 0.95
  n_steps: 3
  buffer_size: 25_000
  target_update_interval: 250
  policy_kwargs: {optimizer_kwargs: {fused: true}}
