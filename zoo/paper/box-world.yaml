# The paper's Table 2. Its LISPR settings were tuned for recovery; the student gets the same.
# The learner behind our defaults was tuned here.
env: lispr/BoxWorld-v0
source: lispr_wrappers.envs.box_world:small_room_policy
algo: QLambda
steps: 2_000_000
solved: 1
hyperparameters: {learning_rate: 0.25, trace_decay: 1.0}
methods:
  lispr: {hyperparameters: {learning_rate: 0.5, trace_decay: 0.8, exploration: 0.2}}
  paper: &paper
    settings: {tolerance: 0, priming: 0, exploration: {kind: epsilon_greedy, epsilon: 0.5}}
  paper-recovery: *paper
  scratch: {hyperparameters: {learning_rate: 0.1, trace_decay: 0.6}}
