# A small learner, of the size of the source's network. Our defaults keep a tenth of the steps for their evidence.
env: lispr/WalkerHardcore-v0
source: lispr_wrappers.envs.walker:flat_ground
algo: SAC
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
  ent_coef: auto_0.1
  learning_starts: 500
  buffer_size: 600_000
  policy_kwargs: {net_arch: [128, 128], optimizer_kwargs: {fused: true}}
methods:
  lispr: {steps: 540_000}
  paper:
  paper-recovery:
  scratch:
  warm-start:
  progressive:
