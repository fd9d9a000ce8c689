# No reward until the goal.
env: Acrobot-v1
source: lispr_wrappers.envs.classic:timid_swing_up
algo: DQN
steps: 20_000
solved: -75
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
  prefill: {steps: 500}
  cloning: {steps: 500}
  critic-switch: {steps: 500}
  jump-start: {anneal: 0.4}
  resfit: {scale_rewards: false}
  ibrl: {scale_rewards: false}
methods:
  lispr:
  scratch:
