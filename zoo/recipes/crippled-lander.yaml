# Gymnasium's lander heuristic, but with full main throttle when |x| > 0.2 (Graves et al.).
env: LunarLanderContinuous-v3
source: lispr_wrappers.envs.lander:crippled
algo: SAC
steps: 60_000  # The source fails in a third of its episodes, so a trial needs 25 to 60 pairs of them.
evaluation_envs: 25
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  train_freq: 2
  learning_starts: 500
  buffer_size: 200_000
  policy_kwargs:
    net_arch: [64, 64]
    optimizer_kwargs: {fused: true}
