"""The default method: plans corrections to the source in a learned model of the plant, for the learner to follow."""
