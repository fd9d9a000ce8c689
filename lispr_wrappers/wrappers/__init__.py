"""The Gymnasium wrappers, which put the source and the gate between a learner and its env."""
