"""Examining a cluster, proving its network, and setting it up."""
