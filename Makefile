# uv creates .venv with the Python of .python-version and the packages of uv.lock.
# If uv is not on PATH, it is installed into .uv first.
PYTHON ?= python3
LOCAL_UV := $(if $(shell command -v uv),,.uv/bin/uv)
UV := $(or $(LOCAL_UV),uv)
# With a package mirror, uv rewrites the URLs in uv.lock, which --locked would refuse. `make lint` checks the lock file.
RUN := $(UV) run

.PHONY: demo test test-lammps lint

demo test test-lammps lint: $(LOCAL_UV)

demo:
	$(RUN) egnn-calc demo

test:
	$(RUN) --extra dev pytest

# LAMMPS's own wheel is the latest release, but lacks the PYTHON package that input scripts need. Those tests run on
# conda-forge's build, which needs micromamba. Neither build is installed into .venv.
test-lammps: .lammps/installed
	$(RUN) --isolated --extra dev --group lammps pytest tests/test_lammps.py -m 'not lammps_python_package'
	micromamba run --prefix ./.lammps pytest tests/test_lammps.py -m lammps_python_package

lint:
	$(UV) lock --check
	$(RUN) --extra dev ruff check .
	$(RUN) --extra dev ruff format --check .
	$(RUN) --extra dev mypy

# In this directory, pyenv would read .python-version and require an installed 3.14.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --only-binary :all: 'uv>=0.14'

.lammps/installed: uv.lock | $(LOCAL_UV)
	micromamba create --yes --quiet --prefix ./.lammps --channel conda-forge 'lammps=*=cpu_py314*openmpi*' mpi4py
	UV_PROJECT_ENVIRONMENT=.lammps $(UV) sync --quiet --inexact --extra dev
	touch $@
