"""How observations and actions are encoded for the learner and the networks."""
