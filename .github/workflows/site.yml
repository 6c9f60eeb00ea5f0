# Publishes the site to GitHub Pages. In the repository's settings, set Pages' source to GitHub Actions.
name: Site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: site
  cancel-in-progress: false

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # The build itself decides which of these runs still hold.
      - uses: actions/cache@v4
        with:
          path: .site-cache
          key: site-${{ hashFiles('helpers/**/*.py', 'notebooks/*/questions.toml', 'constraints.txt') }}
          restore-keys: site-
      - run: make site
      - name: Search the pages for solutions, and try them in a browser
        run: |
          python tools/install.py dev
          .venv/bin/python -m pytest tests/website/test_leaks.py tests/website/test_pages.py
        env:
          DDPLAB_SITE: site
          DDPLAB_NO_SKIPS: "1"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
