"""The judge: a process outside the sandbox, which runs the checks and none of a student's code."""
