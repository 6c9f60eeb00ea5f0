"""The course as a static site. tools/build_site.py is its command."""


class SiteError(Exception):
    """The site can't be built. The text says why, and what to do."""
