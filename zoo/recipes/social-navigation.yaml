# A robot that heads straight for its goal learns to avoid pedestrians (Graves et al.).
env: lispr/SocialNavigation-v0
env_kwargs: {summary: true}
source: lispr_wrappers.envs.social_navigation:go_straight
algo: SAC
steps: 90_000
n_envs: 4
evaluation_envs: 50
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 10
  learning_starts: 500
  buffer_size: 100_000
  ent_coef: auto_0.01
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
