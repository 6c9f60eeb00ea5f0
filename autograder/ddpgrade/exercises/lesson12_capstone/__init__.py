"""Lesson 12. One answer, `main(args)`, and an exercise for each requirement that it must meet."""
