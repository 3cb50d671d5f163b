"""Inference on photos: the detector, batch scoring and heatmaps."""
