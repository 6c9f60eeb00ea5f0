"""What a notebook calls to have an answer checked. Importing it doesn't import torch."""
