"""The stored grades: nbgrader's gradebook, and the record that grading leaves in a notebook."""
