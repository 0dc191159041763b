PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python
FLINK := 2.0.2
# Or each process that a test or a benchmark starts would compile torch and Beam again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test flink test-flink lint bench bench-commands bench-host bench-ablations bench-scale bench-object-store \
	bench-convention-check bench-identity-errors bench-scorer bench-search check-gpu pins

install: .venv/.installed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# The tests compare with InsightFace, whose OpenCV needs libGL. The headless one, installed last, replaces its files.
.venv/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --reinstall-package opencv-python-headless opencv-python-headless
	touch $@

$(BIN)/faceworth: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

demo: $(BIN)/faceworth
	$(BIN)/faceworth demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup $(ARGS)

# Only the jars and shell scripts are used, so any Python's wheel will do.
.flink/pyflink: | install
	$(INSTALL) --no-deps --python-version 3.11 --target .flink apache-flink-libraries==$(FLINK) apache-flink==$(FLINK)

flink: .flink/pyflink
	FACEWORTH_CACHE=.flink/cache $(BIN)/python -c "from faceworth.runners.flink_job_server import fetch_jars; \
		fetch_jars('$(basename $(FLINK))')"

# With CI set, missing test data fails instead of skipping.
test-flink: flink
	CI=true $(BIN)/pytest -m flink $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.images $(ARGS)

bench-commands: install
	$(BIN)/python -m benchmarks.commands $(ARGS)

bench-host: install
	$(BIN)/python -m benchmarks.host $(ARGS)

bench-ablations: install
	$(BIN)/python -m benchmarks.ablations $(ARGS)

bench-convention-check: install
	$(BIN)/python -m benchmarks.convention_check $(ARGS)

bench-identity-errors: install
	$(BIN)/python -m benchmarks.identity_errors $(ARGS)

bench-scorer: install
	$(BIN)/python -m benchmarks.scorer $(ARGS)

bench-search: install
	$(BIN)/python -m benchmarks.search $(ARGS)

check-gpu: install
	PYTHON=$(BIN)/python benchmarks/check_gpu.sh $(ARGS)

bench-scale: install
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-object-store: install
	$(BIN)/python -m benchmarks.object_store $(ARGS)

# The worker image's pins, with the tests' Beam
pins: install
	$(BIN)/uv pip freeze --python $(BIN)/python | grep apache-beam== | $(BIN)/uv pip compile --quiet --system-certs \
		pyproject.toml - --extra gcp --extra aws --python-platform x86_64-manylinux_2_40 \
		--no-header --no-annotate | grep == > docker/requirements.txt
