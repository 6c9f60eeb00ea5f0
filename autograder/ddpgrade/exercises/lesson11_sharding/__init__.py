"""Lesson 11: optimizer state, gradients, weights and checkpoints that are split over the ranks."""
