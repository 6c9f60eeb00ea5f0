"""Rosters, submissions and exports: the files of a learning management system (LMS)."""
