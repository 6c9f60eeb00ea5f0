"""Lesson 05: scoring and predicting on all ranks, with every sample counted once."""
