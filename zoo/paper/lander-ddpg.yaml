# The paper's threshold, 0.2, is on rewards divided by 1,000. That is 200 here, so both readings are run.
# As in the paper, "DDPG" has twin critics and a delayed actor: that is TD3 with no noise on its target.
env: LunarLanderContinuous-v3
source: lispr_wrappers.envs.lander:crippled
algo: TD3
steps: 24_000
n_envs: 2
evidence: null
solved: 280
evaluation_envs: 30
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  n_steps: 5
  learning_starts: 500
  buffer_size: 100_000
  action_noise: {sigma: 0.3, theta: 0.15}
  target_policy_noise: 0.0
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
methods:
  lispr:
  paper:threshold=200:
  paper:threshold=0.2:
  paper-recovery:threshold=200:
  paper-recovery:threshold=0.2:
  scratch:
