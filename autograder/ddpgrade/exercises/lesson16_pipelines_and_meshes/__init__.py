"""Lesson 16: pipelines, meshes and the choice of a layout."""
