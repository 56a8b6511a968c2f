# Every target sets up .venv by itself.
PYTHON ?= python$(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-notebooks test-files test-full gpu-records lab docs pages export check

demo: .venv/.dev
	"$(BIN)/fgnb" replicate nts-net

# The two halves run at once, so that no core waits for the last slow notebook.
test: .venv/.dev
	"$(MAKE)" --jobs 2 test-notebooks test-files

# One thread for each process: torch's threads slow to a crawl when they compete.
test-notebooks: .venv/.dev
	OMP_NUM_THREADS=1 "$(BIN)/nbdev-test" --n-workers 2 --cell-timeout 1800

# xdist's own order would leave the files with few but slow tests to the end.
test-files: .venv/.dev
	OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-full: .venv/.dev
	"$(BIN)/pytest" -m full --capture=no tests/test_full.py
	"$(BIN)/nbdev-test" --n-workers 0 --flags slow

# This installs nothing, so that it also runs offline, with a GPU image's own Python.
gpu-records:
	python3 -c "from fgnb.book.gpu_records import main; main()" $(ARGS)

# Without Quarto on the PATH, nbdev would start an installer under sudo. Quarto gives any page
# with a table the remote scripts that widgets need; we have no widgets, so they are taken out.
docs: .venv/.dev
	@command -v quarto > /dev/null || { \
	  echo "The site needs Quarto. Install it from https://quarto.org/docs/get-started/, or run"; \
	  echo "  micromamba create -y -p .venv/quarto -c conda-forge quarto"; \
	  echo "  micromamba run -p .venv/quarto make docs"; exit 1; } >&2
	"$(BIN)/nbdev-docs"
	find _docs -name '*.html' -print0 | xargs -0 perl -pi -e \
	  's{<script[^>]*(cdn\.jsdelivr[^>]*>|>define\(.jquery[^<]*)</script>}{}g'
	"$(BIN)/pytest" --quiet -m site tests/test_site.py
	@echo "The site starts at $(CURDIR)/_docs/index.html"

pages: .venv/.dev
	"$(BIN)/python" -c "from fgnb.book.pages import refresh; print(*refresh(), sep='\n')"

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
