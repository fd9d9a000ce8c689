# Discrete actions, and a rule that is flawed in one region.
env: MountainCar-v0
source: lispr_wrappers.envs.classic:cautious_climb
algo: DQN
steps: 30_000
solved: -100
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 150_000
  target_update_interval: 250
  policy_kwargs: {optimizer_kwargs: {fused: true}}
peers:
  ibrl: {scale_rewards: false}
methods:
  lispr:
  ibrl:
