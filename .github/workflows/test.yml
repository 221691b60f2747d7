name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # fetches actionlint
      - run: scripts/test lint

  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.13"]
        include:
          - { os: windows-latest, python: "3.9" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}

      - if: runner.os != 'Windows'
        uses: mamba-org/setup-micromamba@v2 # fetches MinIO
      - if: runner.os != 'Windows'
        run: scripts/test linux

      # The same two sets of packages as under Wine, here on Windows itself.
      - if: runner.os == 'Windows'
        env:
          PACKAGES: ${{ matrix.python == '3.9' && 'tf210' || 'current' }}
        run: |
          python -m pip install --editable . --requirement "scripts/requirements/wine-$PACKAGES.txt"
          python -m pytest
