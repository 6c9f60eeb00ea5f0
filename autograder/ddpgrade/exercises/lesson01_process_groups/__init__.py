"""Lesson 01: places, joining a group, and the basic collectives."""
