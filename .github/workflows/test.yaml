# This workflow has not yet run on GitHub. Its scripts also run locally, on Debian 12.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95.0-bookworm
      # The test cluster makes namespaces and mounts, and its images cannot lie on an overlay.
      options: --privileged --init --shm-size 2g
      volumes: [/var/tmp]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: .ci/run
      - run: tests/run publish
