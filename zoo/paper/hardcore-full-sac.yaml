# The paper's budget and networks. A warm start keeps the size of the source's network.
# The paper divides rewards by 300 and starts α at 1/300. On the env's own rewards that is SB3's default, 1.
env: lispr/WalkerHardcore-v0
source: lispr_wrappers.envs.walker:flat_ground
algo: SAC
steps: 4_000_000
info_keys: [distance, is_success]
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-4
  batch_size: 32
  tau: 0.1
  learning_starts: 1000
  buffer_size: 1_000_000
  train_freq: 2
  policy_kwargs: {net_arch: [400, 300], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  paper:
  paper-recovery:
  scratch:
  warm-start: {hyperparameters: {policy_kwargs: {net_arch: [128, 128]}}}
  progressive:
