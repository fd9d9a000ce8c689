# As in the paper, "DDPG" has twin critics and a delayed actor: that is TD3 with no noise on its target.
# The noise is tuned for learning from scratch. The paper's, with sigma 0.2 and theta 0.15, does not find our goal.
env: lispr/SocialNavigation-v0
env_kwargs: {summary: true}
source: lispr_wrappers.envs.social_navigation:go_straight
algo: TD3
steps: 90_000
n_envs: 4
evidence: {min_pairs: 40, share: 0.1}
solved: 0.95
info_keys: [is_success]
evaluation_envs: 50
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 10
  learning_starts: 500
  buffer_size: 100_000
  action_noise: {sigma: 0.1, theta: 0.02}
  target_policy_noise: 0.0
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  paper:
  paper-recovery:
  scratch: {steps: 300_000}
