"""The logistic regression head, its optimizers and calibration, and the model file."""
