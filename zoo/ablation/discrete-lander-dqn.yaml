# The start of the suite's task, with one part of the defaults changed at a time.
env: LunarLander-v3
source: lispr_wrappers.envs.lander:crippled_discrete
algo: DQN
steps: 22_500
evidence: null
solved: 260
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 150_000
  target_update_interval: 250
  exploration_fraction: 0.667  # The same 15,000 steps.
  policy_kwargs: {optimizer_kwargs: {fused: true}}
methods:
  lispr:
  "lispr:threshold=main_value":
  "lispr:exploration={kind=action_noise,share=1}":
  "lispr:harm_limit=null":
