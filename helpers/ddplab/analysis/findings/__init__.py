"""Silent bugs: runs that finish without an error, and are wrong."""
