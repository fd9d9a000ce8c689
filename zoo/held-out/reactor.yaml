# A process with lag under a sluggish PI loop.
env: lispr/StirredReactor-v0
source: lispr_wrappers.envs.process:sluggish_reactor_pi
algo: SAC
steps: 6_000
solved: -210
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
peers:
  resfit: {scale: 1}
methods:
  lispr:
  resfit:
