# A small learner, of the size of the source's network. Our defaults keep a tenth of the steps for their evidence.
# As in the paper, "DDPG" has twin critics and a delayed actor: that is TD3 with no noise on its target.
env: lispr/WalkerHardcore-v0
source: lispr_wrappers.envs.walker:flat_ground
algo: TD3
steps: 600_000
n_envs: 16
evidence: {min_pairs: 40, share: 0.05}
info_keys: [distance, is_success]
evaluation_envs: 50
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  gradient_steps: 4
  n_steps: 3
  learning_starts: 500
  buffer_size: 600_000
  action_noise: {sigma: 0.3, theta: 0.15}
  target_policy_noise: 0.0
  policy_kwargs: {net_arch: [128, 128], optimizer_kwargs: {fused: true}}
methods:
  lispr: {steps: 540_000}
  paper:
  paper-recovery:
  scratch:
  warm-start:
  progressive:
