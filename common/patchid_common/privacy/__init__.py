"""Secure aggregation and differential privacy. An audit starts here, then reads a site's node."""
