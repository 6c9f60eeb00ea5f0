"""The course's checks: a folder for each lesson, whose modules are searched for `@exercise`.

A check holds no solution: it compares with one process or with PyTorch, and reads the trace.
"""
