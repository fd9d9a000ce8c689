# The start of the suite's task, with one part of the defaults changed at a time.
env: LunarLander-v3
source: lispr_wrappers.envs.lander:crippled_discrete
algo: PPO
steps: 30_000
evidence: null
solved: 260
n_envs: 4
normalize: true
evaluation_envs: 30
hyperparameters:
  n_steps: 128
  policy_kwargs: {optimizer_kwargs: {fused: true, eps: 1e-5}}
methods:
  lispr:
  "lispr:threshold=main_value":
  "lispr:exploration={kind=action_noise,share=1}":
  "lispr:harm_limit=null":
