"""The settings of a training, and its sequence from the first round to the test."""
