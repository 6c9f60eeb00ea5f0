"""`ddpgrade sample`: a made-up class to try grading on."""
