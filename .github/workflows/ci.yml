name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # Ubuntu 24.04 restricts user namespaces, and the isolation tests may not skip.
      - name: Let bubblewrap make user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          TORCH_BUILD: auto

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, scripts: .venv/bin }
          - { os: windows-2025, scripts: .venv/Scripts }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python tools/install.py dev
      - run: ${{ matrix.scripts }}/ddplab doctor
      - run: ${{ matrix.scripts }}/python -m pytest tests/portable
