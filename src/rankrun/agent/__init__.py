"""The process that runs on each node. Standard library only, Python 3.9, sent over the link."""
