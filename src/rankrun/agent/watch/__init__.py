"""Watching ranks from outside and through their hooks: samples, stacks, and the state of the node at a death."""
