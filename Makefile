# Each target installs what it needs into .venv, from a bare Python 3.14 or later.
CHECK_VERSION := -c 'import sys; sys.exit(sys.version_info < (3, 14))'
PYTHON ?= $(shell for python in python3 python3.14 python3.15; do \
	$$python $(CHECK_VERSION) 2> /dev/null && echo $$python && exit; done; echo python3)
# ARGS must not reach the make that a test runs.
MAKEOVERRIDES :=
unexport ARGS
BIN := .venv/bin

define install
@$(BIN)/python $(CHECK_VERSION) || { \
	echo "error: .venv has $$($(BIN)/python -V), but cptrl requires 3.14 or later." \
	"Run rm -r .venv, then make again." >&2; exit 1; }
$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable "$(1)"
touch $@
endef

.PHONY: run test lint wheel benchmarks

run: .venv/has-cptrl
	$(BIN)/python -m experiments trading $(ARGS)

# The tests' networks are too small to gain from threads, so two processes share the work.
test: export OMP_NUM_THREADS = 1
test: .venv/has-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/has-dev
	.ci/check-wheel

benchmarks: .venv/has-peers
	$(BIN)/python -m experiments speed
	$(BIN)/python -m experiments optimality

$(BIN)/python:
	@$(PYTHON) $(CHECK_VERSION) || { \
		echo "error: cptrl requires Python 3.14 or later. Set PYTHON to its path." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/has-cptrl: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.)

.venv/has-dev .venv/has-peers: EXTRAS = $*,mujoco
.venv/has-dev .venv/has-peers: .venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.[$(EXTRAS)])
