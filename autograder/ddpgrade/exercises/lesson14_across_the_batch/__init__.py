"""Lesson 14: what averaging the gradients does not cover."""
