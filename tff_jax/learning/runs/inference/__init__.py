"""Uses the model of a run that has ended: to predict, to evaluate and as a warm start."""
