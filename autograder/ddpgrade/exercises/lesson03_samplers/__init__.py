"""Lesson 03: sharing out a dataset, or a stream, over the ranks."""
