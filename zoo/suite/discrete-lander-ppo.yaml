# Discrete and on-policy.
env: LunarLander-v3
source: lispr_wrappers.envs.lander:crippled_discrete
algo: PPO
steps: 60_000
solved: 280
n_envs: 4
normalize: true
evaluation_envs: 30
hyperparameters:
  n_steps: 128
  policy_kwargs: {optimizer_kwargs: {fused: true, eps: 1e-5}}
peers:
  cloning: {steps: 5000}
methods:
  lispr:
  residual:
