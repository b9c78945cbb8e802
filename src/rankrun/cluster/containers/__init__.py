"""Running a node's agent inside a container."""
