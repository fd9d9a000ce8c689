# Slightly wrong everywhere: a PD controller with offset encoders.
env: Reacher-v5
source: lispr_wrappers.envs.robots:offset_encoder_pd
algo: SAC
steps: 6_000
solved: -4.1
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
peers:
  resfit: {scale: 0.03}
  policy-decorator: {scale: 0.1}
methods:
  lispr:
  policy-decorator:
