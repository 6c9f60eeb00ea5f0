"""What a student meets around the lessons."""
