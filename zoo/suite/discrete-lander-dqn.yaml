# Discrete and off-policy.
env: LunarLander-v3
source: lispr_wrappers.envs.lander:crippled_discrete
algo: DQN
steps: 30_000
solved: 280
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 150_000
  target_update_interval: 250
  policy_kwargs: {optimizer_kwargs: {fused: true}}
peers:
  prefill: {steps: 10_000}
  cloning: {steps: 2000}
  critic-switch: {steps: 10_000}
  jump-start: {anneal: 0.4}
methods:
  lispr:
  resfit:
