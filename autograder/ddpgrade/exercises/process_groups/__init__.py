"""Lesson 01: places, joining a group, and the basic collectives."""

LESSON = "01_process_groups"
