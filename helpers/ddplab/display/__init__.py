"""Showing things: HTML with its plain text in a notebook, and that plain text anywhere else."""

from ddplab.display.errors import brief_interrupts, show_error
from ddplab.display.frontend import shell, show, watched_shell
from ddplab.display.markup import Tone
from ddplab.display.text import labelled
from ddplab.display.views import show_diagnosis, show_note, show_output, show_results

__all__ = [
    "Tone",
    "brief_interrupts",
    "labelled",
    "shell",
    "show",
    "show_diagnosis",
    "show_error",
    "show_note",
    "show_output",
    "show_results",
    "watched_shell",
]
