"""Lesson 13: training a language model."""
