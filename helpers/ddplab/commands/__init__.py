"""The `ddplab` commands that run and explain a user's own job."""
