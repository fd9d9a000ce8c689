"""The settings, and the rule that selects the source or the learner."""
