"""The course's pictures, one module for each. Most are drawn from the results of real runs."""
