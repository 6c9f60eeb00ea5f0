# Every path here is relative, so that the checkout may live in a folder with a space in its name.

PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
# Linux without an NVIDIA GPU gets torch's small CPU build. TORCH_BUILD=default takes pip's own
# choice instead, and TORCH_INDEX names an index to take torch from.
export TORCH_BUILD TORCH_INDEX
# The folder that `make lab` copies the lessons to.
DIR ?= ddp-course
# The lesson for `make test-lesson`, `make mutants` and `make refresh`. The last two default to all.
LESSON ?=

BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# A file's tests stay together, because they share courses and browsers that are slow to set up.
# Reordered by their number of tests, the few long runs of the masters would come last, on one core.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
  --no-loadscope-reorder

.PHONY: help lab install site test test-lesson validate test-all mutants lint bench refresh

help:
	@echo "make lab           open the course in JupyterLab"
	@echo "make install       install ddplab and ddpgrade into .venv, and open nothing"
	@echo "make site          build the lessons and the manual as web pages, in site/"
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

install: .venv/course.stamp
	@echo "ddplab and ddpgrade are in $(BIN). To put them on your PATH: source $(BIN)/activate"

site: .venv/site.stamp
	$(BIN)/python tools/build_site.py

test: .venv/dev.stamp
	$(PYTEST) -m "not lessons and not slow"

# Every test of one lesson has that lesson's name in its id.
test-lesson: .venv/dev.stamp
	@test -f "source/$(LESSON)/$(LESSON).ipynb" || { \
	  echo "Name a lesson, as in LESSON=01_process_groups. There are:" $$(ls source) >&2; exit 1; }
	$(PYTEST) -m "not slow" -k "$(LESSON)"

validate: .venv/dev.stamp
	$(PYTEST) -m "lessons and not slow"

test-all: .venv/dev.stamp .venv/libraries.stamp
	$(PYTEST)

mutants: .venv/dev.stamp
	$(BIN)/python tools/mutants.py $(LESSON)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/dev.stamp .venv/bench.stamp
	@missed=0; for name in launch spare_ranks link recording explain grading; do \
	  $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

refresh: .venv/dev.stamp
	$(BIN)/python tools/lesson.py refresh $(LESSON)

.venv/course.stamp: pyproject.toml constraints.txt
	@"$(PYTHON)" tools/install.py
	@touch $@

# An extra of pyproject.toml, by its name.
.venv/%.stamp: .venv/course.stamp
	@$(BIN)/python tools/install.py $*
	@touch $@
