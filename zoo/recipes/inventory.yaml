# A base-stock rule that ignores the demand forecast.
env: lispr/Inventory-v0
source: lispr_wrappers.envs.operations:base_stock
algo: SAC
steps: 10_000
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
