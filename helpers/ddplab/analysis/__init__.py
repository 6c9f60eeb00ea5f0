"""Pure functions from the events of a run to its diagnosis and findings."""
