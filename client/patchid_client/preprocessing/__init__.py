"""Runs photos through card detection, masking and feature extraction, in parallel."""
