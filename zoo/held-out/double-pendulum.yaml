# An unstable plant under LQR with a wrong model.
env: InvertedDoublePendulum-v5
source: lispr_wrappers.envs.robots:wrong_model_lqr
algo: SAC
steps: 8_000
solved: 936
env_kwargs: {max_episode_steps: 100}
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
peers:
  policy-decorator: {scale: 0.1}
methods:
  lispr:
  policy-decorator:
