"""A made-up class, to try grading on."""
