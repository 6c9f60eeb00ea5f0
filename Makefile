# Every path here is relative, so that the checkout may live in a folder with a space in its name.

PYTHON ?= python3
# On Linux the default torch is a CUDA build of several GB. To get the small CPU build, set this to
# the CPU index that pytorch.org/get-started gives: make lab TORCH_INDEX=...
TORCH_INDEX ?=
# The folder that `make lab` copies the lessons to.
DIR ?= ddp-course
# The lesson for `make test-lesson`, `make mutants` and `make refresh`. The last two default to all.
LESSON ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
# A file's tests stay together, because they share courses and browsers that are slow to set up.
# Reordered by their number of tests, the few long runs of the masters would come last, on one core.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
  --no-loadscope-reorder

.PHONY: help lab test test-lesson validate test-all mutants lint bench refresh

help:
	@echo "make lab           open the course in JupyterLab"
	@echo "make test          run the quick tests, which touch every part"
	@echo "make test-lesson   test one lesson's master, answers and questions (LESSON=name)"
	@echo "make validate      test every lesson's master, answers and questions"
	@echo "make test-all      run every test"
	@echo "make mutants       test the checks with faulty solutions (LESSON=name for one)"
	@echo "make lint          run ruff and mypy"
	@echo "make bench         time launching, the emulated link, recording, explaining and grading"
	@echo "make refresh       rerun the masters and regenerate notebooks/ (LESSON=name for one)"

lab: .venv/course.stamp
	$(BIN)/ddplab start "$(DIR)"

test: .venv/dev.stamp
	$(PYTEST) -m "not lessons and not slow"

# Every test of one lesson has that lesson's name in its id.
test-lesson: .venv/dev.stamp
	@test -f "source/$(LESSON)/$(LESSON).ipynb" || { \
	  echo "Name a lesson, as in LESSON=01_process_groups. There are:" $$(ls source) >&2; exit 1; }
	$(PYTEST) -m "not slow" -k "$(LESSON)"

validate: .venv/dev.stamp
	$(PYTEST) -m "lessons and not slow"

test-all: .venv/dev.stamp
	$(PIP) --quiet --editable ".[libraries]"
	$(PYTEST)

mutants: .venv/dev.stamp
	$(BIN)/python tools/mutants.py $(LESSON)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/dev.stamp
	$(PIP) --quiet --editable ".[bench]"
	@missed=0; for name in launch link recording explain grading; do \
	  $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

refresh: .venv/dev.stamp
	$(BIN)/python tools/lesson.py refresh $(LESSON)

# pip comes last in a new environment, so an attempt that failed halfway is made again.
$(BIN)/pip:
	@"$(PYTHON)" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null || { \
	  echo "ddplab needs Python 3.11 or newer, but $(PYTHON) is: $$("$(PYTHON)" -V 2>&1)" >&2; \
	  echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
	  exit 1; }
	"$(PYTHON)" -m venv .venv

.venv/course.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(if $(TORCH_INDEX),$(PIP) --no-deps --index-url "$(TORCH_INDEX)" torch)
	$(PIP) --editable .
	@touch $@

.venv/dev.stamp: .venv/course.stamp
	$(PIP) --editable ".[dev]"
	@touch $@
