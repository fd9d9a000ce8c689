# The paper's budget and networks. A warm start keeps the size of the source's network.
# As in the paper, "DDPG" has twin critics and a delayed actor: that is TD3 with no noise on its target.
# SB3 has one learning_rate and one tau. These are the paper's for the actor; its critics have 1e-3 and 0.005.
env: lispr/WalkerHardcore-v0
source: lispr_wrappers.envs.walker:flat_ground
algo: TD3
steps: 4_000_000
info_keys: [distance, is_success]
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-4
  batch_size: 32
  tau: 0.01
  learning_starts: 1000
  buffer_size: 1_000_000
  train_freq: 2
  action_noise: {sigma: 0.3, theta: 0.15}
  target_policy_noise: 0.0
  policy_kwargs: {net_arch: [400, 300], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  paper:
  paper-recovery:
  scratch:
  warm-start: {hyperparameters: {policy_kwargs: {net_arch: [128, 128]}}}
  progressive:
