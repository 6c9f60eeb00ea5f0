"""Lesson 08: who a rank is on a cluster, what its node must do for it, and which GPU it has."""
