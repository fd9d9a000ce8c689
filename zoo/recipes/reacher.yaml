# A PD controller whose encoders are offset.
env: Reacher-v5
source: lispr_wrappers.envs.robots:offset_encoder_pd
algo: SAC
steps: 8_000
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
