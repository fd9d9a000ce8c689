# The crippled lander with discrete actions: the heuristic, but the main engine when |x| > 0.2.
env: LunarLander-v3
source: lispr_wrappers.envs.lander:crippled_discrete
algo: PPO
steps: 64_000
n_envs: 4
normalize: true
evaluation_envs: 25
hyperparameters:
  n_steps: 128
  policy_kwargs:
    optimizer_kwargs: {fused: true, eps: 1e-5}
