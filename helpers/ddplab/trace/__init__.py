"""What ranks do, as plain data, and its encoding. Nothing here imports torch."""
