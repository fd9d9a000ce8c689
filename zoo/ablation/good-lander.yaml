# The start of the suite's task, with one part of the defaults changed at a time.
env: LunarLanderContinuous-v3
source: lispr_wrappers.envs.lander:good
algo: SAC
steps: 9_000
evidence: null
solved: 280
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  "lispr:threshold=main_value":
  "lispr:exploration={kind=action_noise,share=1}":
  "lispr:harm_limit=null":
