"""Lesson 06: repairs of programs that hang, crash or drift."""
