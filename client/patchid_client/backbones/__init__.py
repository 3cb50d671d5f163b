"""Frozen backbones that map patches to feature vectors, and their pinned weights."""
