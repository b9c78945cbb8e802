"""`rankrun setup`: `versions` chooses, `steps` spells the choice out, and `applying` or `export` does the rest."""
