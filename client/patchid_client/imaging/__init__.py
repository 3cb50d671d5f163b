"""Image decoding, geometry, patch extraction and data augmentation."""
