# Each target first builds the environment, in ./.env unless ENV says otherwise.
ENV ?= $(CURDIR)/.env
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
READY := $(ENV)/.ready
PYTHON := $(ENV)/bin/python
# One single-threaded worker for each core. A file's tests share fixtures, so one worker runs them.
PYTEST := OMP_NUM_THREADS=1 "$(PYTHON)" -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo hdc-open starter test test-slow lint benchmarks gpu env

demo: env
	"$(PYTHON)" -m hdc_venice demo

# Train the starter on the photos of DATA, and put it in the package with its Venices.
# docs/starter.md has the layout.
STARTER := output/starter
starter: env
	@test -n "$(DATA)" || { echo "Name the data's folder: make starter DATA=folder" >&2; exit 2; }
	for part in train train_boxes; do test -f "$(STARTER)/from_$$part.jsonl" || \
	  "$(PYTHON)" -m hdc_venice data from-coco "$(DATA)/instances_$$part.json" "$(DATA)/images" \
	    "$(STARTER)/from_$$part.jsonl" || exit 2; done
	"$(PYTHON)" -m hdc_venice train --config-file starter.yaml --resume OUTPUT_DIR "$(STARTER)" \
	  DATASETS.TEST "$(DATA)/val.jsonl" DATASETS.TRAIN "$(DATA)/train.jsonl" "$(DATA)/train_boxes.jsonl" \
	  "$(STARTER)/from_train.jsonl" "$(STARTER)/from_train_boxes.jsonl"
	"$(PYTHON)" tools/pack_starter.py "$(STARTER)/model_final.pth"
	"$(PYTHON)" tools/fit_starter_venice.py "$(DATA)" "$(STARTER)"

# Train the heads of hdc-open on DATA, and put them in the package with its Venice.
# docs/hdc-open.md has the layout.
hdc-open: env
	@test -n "$(DATA)" || { echo "Name the data directory: make hdc-open DATA=directory" >&2; exit 2; }
	"$(PYTHON)" tools/build_open_model.py "$(DATA)" output/hdc-open
	"$(PYTHON)" -m tools.fit_open_venice "$(DATA)" output/hdc-open

test: env
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow"

test-slow: env
	"$(PYTHON)" -m pip install -q --root-user-action ignore --no-build-isolation -e ".[test]"
	$(PYTEST) -m slow

benchmarks: env
	"$(PYTHON)" -m benchmarks

# All that needs a GPU, with whatever `python` has a CUDA build of torch. It writes to RESULTS, and
# stops after 8 minutes. STEPS selects some steps, and DEVICE=cpu is a smoke test with tiny models.
DEVICE := cuda
RESULTS := output/gpu
gpu:
	python -m benchmarks.gpu --device $(DEVICE) --output "$(RESULTS)" $(if $(TIMEOUT),--timeout $(TIMEOUT)) $(STEPS)

lint: env
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy

# Triton is not in environment.yml, as conda-forge has it for Linux only.
env:
	@if ! cat environment.yml pyproject.toml | cmp -s - "$(READY)"; then \
	  test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda. To get micromamba, see" \
	    "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2; exit 2; }; \
	  if test -d "$(ENV)/conda-meta"; then verb=update; else verb=create; fi; \
	  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env $$verb -q -p "$(ENV)" -f environment.yml && \
	  { test "$$(uname -sm)" != "Linux x86_64" || \
	    "$(CONDA)" install -y -q -p "$(ENV)" -c conda-forge "triton>=3.6"; } && \
	  "$(PYTHON)" -m pip install -q --root-user-action ignore --no-deps --no-build-isolation -e . && \
	  cat environment.yml pyproject.toml > "$(READY)"; \
	fi
