"""A term's controls: the settings in term.toml, due dates, and the reading of times."""
