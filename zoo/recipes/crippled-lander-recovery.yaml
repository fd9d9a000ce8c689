# The crippled lander, with a learner that only has to get back to where the source succeeds.
env: LunarLanderContinuous-v3
source: lispr_wrappers.envs.lander:crippled
algo: SAC
wrapper: recovery
steps: 45_000
evaluation_envs: 25
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  train_freq: 2
  learning_starts: 500
  buffer_size: 200_000
  policy_kwargs:
    net_arch: [64, 64]
    optimizer_kwargs: {fused: true}
