"""The success predictor G: networks and the buffer of transitions."""
