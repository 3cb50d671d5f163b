"""Argument parsers and output formatting for the commands that run at a site."""
