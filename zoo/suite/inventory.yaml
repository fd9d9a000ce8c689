# Engineering units and noisy returns, under the best fixed base-stock rule.
env: lispr/Inventory-v0
source: lispr_wrappers.envs.operations:base_stock
algo: SAC
steps: 6_000
solved: 610_000
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
peers:
  resfit: {scale: 2}
  policy-decorator: {scale: 2}
methods:
  lispr:
  resfit:
