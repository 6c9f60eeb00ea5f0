"""The course's pictures, one module for each. All are drawn from the results of real runs."""
