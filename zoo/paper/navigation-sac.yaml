# Learning from scratch gets ten times the steps, which is the paper's ratio.
env: lispr/SocialNavigation-v0
source: lispr_wrappers.envs.social_navigation:go_straight
algo: SAC
steps: 100_000
solved: 0.95
info_keys: [is_success]
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  train_freq: 2
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  paper:
  paper-recovery:
  scratch: {steps: 1_000_000}
