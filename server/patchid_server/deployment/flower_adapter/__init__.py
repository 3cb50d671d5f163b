"""The server's only access to Flower's private modules."""
