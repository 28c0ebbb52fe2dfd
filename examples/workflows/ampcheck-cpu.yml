# Copy to .github/workflows/. Checks mixed precision on simulated GPUs, on an ordinary runner.
name: Mixed precision

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  ampcheck:
    runs-on: ubuntu-latest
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
          cache: pip
      - name: Install
        # The CPU build of torch is all that the virtual GPU needs. List ampcheck in requirements.txt.
        run: |
          python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
          python -m pip install -r requirements.txt
      - name: Check
        # To gate on regressions too, commit one run's report.json as ampcheck-baseline.json.
        run: |
          options=()
          if [ -f ampcheck-baseline.json ]; then
            options+=(--ampcheck-baseline=ampcheck-baseline.json)
          fi
          if [ "$GITHUB_EVENT_NAME" = pull_request ]; then
            options+=(--ampcheck-against=HEAD^1)
          fi
          python -m pytest --ampcheck="$MODEL" --ampcheck-profile=t4,a100 "${options[@]}" \
            --ampcheck-json=reports/report.json --ampcheck-html=reports/report.html \
            --junitxml=reports/junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ampcheck-cpu
          path: reports/
