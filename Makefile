PYTHON ?= python3
BIN := .venv/bin

# TORCH=cpu takes torch's build without NVIDIA's libraries. The environment remembers the choice.
TORCH ?= $(if $(wildcard .venv/torch-cpu),cpu)
ifneq ($(filter-out cpu,$(TORCH)),)
$(error TORCH can only be cpu. Leave it out for the default build, which on Linux has CUDA)
endif
BEFORE_INSTALL := $(BIN)/python $(if $(TORCH),.venv/torch-cpu)
REQUIREMENTS := pyproject.toml $(wildcard requirements/*.txt)

.DEFAULT_GOAL := install
.PHONY: install serve test test-slow lint

# An environment that has the tools for development keeps them up to date.
serve: $(if $(wildcard .venv/installed),.venv/installed,.venv/serving)
	$(BIN)/tokenloft serve --print-credentials $(FLAGS)

install: .venv/installed

# One thread for each process, because threads that spin on shared cores are several times slower.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' $(FLAGS)

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run

$(BIN)/python:
	@$(PYTHON) -I platform/tokenloft/systems.py
	$(PYTHON) -m venv .venv

# PyTorch publishes its CPU build on an index of its own, which uv knows. pip then finds the pin satisfied.
.venv/torch-cpu: requirements/base.txt | $(BIN)/python
	$(BIN)/python -m pip install uv==0.13.15
	$(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu --no-deps --reinstall $$(grep '^torch==' $<)
	touch $@

.venv/serving: $(REQUIREMENTS) | $(BEFORE_INSTALL)
	$(BIN)/python -m pip install --editable '.[client]'
	touch $@

.venv/installed: $(REQUIREMENTS) | $(BEFORE_INSTALL)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
