"""Training of the segmentation decoder on composites of real frames and synthetic marks."""
