"""Changes the data that a stock SB3 learner trains on."""
