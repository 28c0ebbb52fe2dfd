# Copy to .github/workflows/. Checks mixed precision on the runner's own GPU.
# Your noxfile.py needs one line: from ampcheck.nox import gpu
name: Mixed precision on a GPU

on:
  # Only in a private repository: a fork's code would run on your own machine.
  # pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Two jobs on one card would spoil each other's timings.
concurrency: ampcheck-gpu

jobs:
  ampcheck:
    runs-on: [self-hosted, linux] # Add your GPU runner's label.
    timeout-minutes: 30
    env:
      MODEL: my_model # A dotted name, a file or a folder.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # A pull request is checked out as a merge, whose first parent is its base.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        # requirements.txt lists ampcheck, and the torch that suits the runner's driver.
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/python" -m pip install nox -r requirements.txt
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Check
        run: |
          options=()
          if [ "$GITHUB_EVENT_NAME" = pull_request ]; then
            options+=(--ampcheck-against=HEAD^1)
          fi
          nox -s gpu -- "$MODEL" "${options[@]}" \
            --ampcheck-json=reports/report.json --ampcheck-html=reports/report.html \
            --junitxml=reports/junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ampcheck-gpu
          path: reports/
