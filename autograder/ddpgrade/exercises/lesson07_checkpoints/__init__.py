"""Lesson 07: checkpoints that survive a killed rank, and resume the very same run."""
