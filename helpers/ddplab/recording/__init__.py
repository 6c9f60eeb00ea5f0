"""What `ddplab.record` does in a rank of the user's own job, around the script that it runs."""
