"""Lesson 04: training steps that equal one process's, and the numbers logged from them."""
