name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # .ci/run finds these as python3.12 and python3.15.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.15
      # For the Arm build of Python that .ci/arm emulates.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, ubuntu-24.04-arm, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install ".[test]"
      - run: python -m jaxnorm
      # Windows has no kernels, so the tests that need them are left out there.
      - if: runner.os == 'Windows'
        run: python -m pytest -n auto -k "not numba" tests/core/test_functions.py tests/core/test_gradients.py
      - if: runner.os != 'Windows'
        run: python -m pytest -n auto
