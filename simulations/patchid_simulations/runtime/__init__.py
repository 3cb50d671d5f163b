"""Runs simulated sites in the current process or through `flwr run`."""
