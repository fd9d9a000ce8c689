# An on-off price rule. No action affects most of the cost.
env: lispr/Battery-v0
source: lispr_wrappers.envs.operations:price_threshold
algo: SAC
steps: 8_000
solved: -7147  # The optimum, from benchmarks/battery_optimum.py.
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
methods:
  lispr:
  resfit:
