"""Facts in, plan out. Every rule is a pure function of data."""
