"""The life cycle of a job."""
