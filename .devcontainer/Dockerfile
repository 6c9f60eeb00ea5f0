FROM python:3.11-bookworm
# The volume for .venv takes this folder's permissions, and the user's id may be changed later.
RUN useradd --create-home --shell /bin/bash student && install -d -m 777 /workspace/.venv
