"""Events in, verdict out. Pure functions of data."""
