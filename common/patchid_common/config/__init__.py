"""Validated settings, the feature recipe, labels and data splits."""
