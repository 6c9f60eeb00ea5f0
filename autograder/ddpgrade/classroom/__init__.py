"""Running a class on nbgrader's converters and gradebook, with a folder for each stage."""
