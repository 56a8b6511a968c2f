# Every target sets up .venv by itself.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lab export check

demo: .venv/.dev
	"$(BIN)/fgnb" replicate nts-net

# Two files at a time, on one thread each: torch's threads slow to a crawl when they compete.
test: .venv/.dev
	OMP_NUM_THREADS=1 "$(BIN)/nbdev-test" --n-workers 2
	OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2 --dist loadfile

lab: .venv/.dev .venv/.lab
	"$(BIN)/jupyter" lab --allow-root nbs/index.ipynb

export: .venv/.dev
	"$(BIN)/nbdev-export"
	"$(BIN)/ruff" format --quiet
	"$(BIN)/nbdev-clean"

check: .venv/.dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# Installs an extra, and again whenever pyproject.toml's content changes.
.PRECIOUS: .venv/.%
.venv/.%: pyproject.toml | .venv/pyvenv.cfg
	cmp -s $< $@ || "$(BIN)/python" -m pip install --quiet --editable ".[$*]"
	cp $< $@
