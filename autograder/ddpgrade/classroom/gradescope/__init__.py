"""Gradescope: writing a lesson's autograder zip, and what that zip runs in the container."""
