# The paper's Table 1. Its LISPR settings were tuned for recovery; the student and our defaults get the same.
# The paper runs for 500,000 steps, but in these rooms every method is done long before.
env: lispr/MultiRoom-v0
source: lispr_wrappers.envs.multiroom:two_room_policy
algo: QLambda
steps: 20_000
solved: 1
hyperparameters: {learning_rate: 0.25, trace_decay: 0.0}
methods:
  lispr:
  paper: &paper
    settings: {tolerance: 0, priming: 0, exploration: {kind: epsilon_greedy, epsilon: 0.25}}
  paper-recovery: *paper
  scratch: {hyperparameters: {learning_rate: 0.5, trace_decay: 0.6}}
