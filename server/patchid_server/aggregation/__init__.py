"""Broadcasts the server's requests to the sites, and aggregates their replies."""
