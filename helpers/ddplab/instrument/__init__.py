"""What runs inside a rank to watch it, and every patch of torch."""
