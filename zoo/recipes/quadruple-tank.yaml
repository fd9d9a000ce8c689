# Two mistuned PI loops on coupled tanks (Johansson).
env: lispr/QuadrupleTank-v0
source: lispr_wrappers.envs.process:mistuned_tank_pi
algo: SAC
steps: 8_000
evaluation_envs: 30
observation_names: [level 1 (cm), level 2 (cm), level 3 (cm), level 4 (cm), setpoint 1 (cm), setpoint 2 (cm)]
action_names: [pump 1 (V), pump 2 (V)]
hyperparameters:
  learning_rate: 1e-3
  batch_size: 128
  learning_starts: 500
  buffer_size: 100_000
  policy_kwargs: {net_arch: [64, 64], optimizer_kwargs: {fused: true}}
