"""Reproduces Tables 1 to 4 of the paper on the user's photos."""
