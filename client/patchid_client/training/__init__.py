"""The statistics and updates that a site computes. It needs neither pixels nor torch."""
