# Slightly wrong everywhere.
env: Pendulum-v1
source: lispr_wrappers.envs.classic:overeager_swing_up
algo: SAC
steps: 4_000
solved: -140
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
peers:
  prefill: {steps: 200}
  cloning: {steps: 200}
  critic-switch: {steps: 200}
  jump-start: {anneal: 0.15}
  resfit: {scale: 2, entropy: 0.01}
  policy-decorator: {scale: 2}
methods:
  lispr:
  resfit:
