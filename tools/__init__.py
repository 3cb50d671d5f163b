"""Scripts that build the distributed weights and the references in the manual."""
