"""Statistics of measured returns that bound what the learner may do."""
