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
    env:
      STOKER_TORCH_INDEX: ${{ vars.STOKER_TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/stoker
          key: engine-${{ hashFiles('scripts/engine/*') }}
      - run: bash .ci/run
