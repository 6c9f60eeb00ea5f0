"""Generating the student version of each lesson from its master."""
