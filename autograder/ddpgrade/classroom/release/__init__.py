"""From the masters to the student versions."""
