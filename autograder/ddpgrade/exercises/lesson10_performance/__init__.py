"""Lesson 10: measuring, fitting and predicting. No verdict depends on this machine's speed."""
