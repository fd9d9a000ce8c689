"""Other methods that reuse a source with a stock SB3 learner."""
