"""Lesson 09: an all-reduce from send and recv, and DDP from hooks and all-reduces."""
