"""Input data: manifests, data-set layouts and mask zones. It imports no image or ML library."""
