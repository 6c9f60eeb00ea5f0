"""Lesson 15: splitting each layer over the ranks."""
