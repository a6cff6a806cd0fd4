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
    # The test cluster needs Debian 12, and namespaces of its own.
    container:
      image: python:3.11-bookworm
      options: --privileged --volume /mnt/tmp:/tmp
    timeout-minutes: 45
    env:
      STOKER_TORCH_INDEX: ${{ vars.STOKER_TORCH_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/stoker
          key: engine-${{ hashFiles('scripts/engine/*') }}
      - run: bash .ci/run
