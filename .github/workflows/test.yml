name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-latest, python: "3.12" }
          - { os: windows-latest, python: "3.11" }
          - { os: macos-latest, python: "3.11" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - if: runner.os != 'Windows'
        run: make test PYTHON=python
      # Windows has no make, and its checkout has no links for mypy to follow.
      - if: runner.os == 'Windows'
        shell: bash
        run: |
          python -m pip install --constraint constraints.txt --editable ".[cpu,dev]"
          python -m pytest -n 2 --dist worksteal
