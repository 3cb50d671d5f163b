"""Deployment with real sites: the server directory, the SuperLink and a fault-tolerant grid."""
