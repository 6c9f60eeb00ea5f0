"""Scores and grading records: writing them, and reading where each student stands."""
