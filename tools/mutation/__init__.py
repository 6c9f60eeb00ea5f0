"""The parts of tools/mutants.py, which tests the checks with faulty copies of the solutions."""
