"""Grading submissions: recovering each notebook, and running it in a sandbox."""
