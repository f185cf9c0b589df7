# This workflow has not yet run on GitHub. Each step is one of hack/release, which also runs locally.
# CONTRIBUTING.md lists the variables and secrets that say where it publishes.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: hack/release check-tag "$GITHUB_REF_NAME"

  test:
    needs: check
    uses: ./.github/workflows/test.yaml

  build:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    # As in test.yaml. The image that we publish takes its C library from this system's packages.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --init --shm-size 2g
      volumes: [/var/tmp]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/tools
      - run: hack/release build
      - run: hack/release test
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}
          path: target/packages
          if-no-files-found: error

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      packages: write
      id-token: write # for the package index's trusted publishing
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/download-artifact@v4
        with:
          pattern: packages-*
          merge-multiple: true
          path: target/packages
      - run: hack/release assemble
      - run: hack/release login
        env:
          # The workflow's own token goes only to a registry that is declared to be GitHub's.
          REGISTRY_USER: ${{ vars.REGISTRY_IS_GITHUB == 'true' && github.actor || vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ vars.REGISTRY_IS_GITHUB == 'true' && github.token || secrets.REGISTRY_PASSWORD }}
      - run: hack/release publish-image
      - run: hack/release publish-chart
      - run: hack/release publish-files
        env:
          GH_TOKEN: ${{ github.token }}
      # Last, because an index never takes a version twice.
      - run: hack/release publish-wheels
        if: vars.PYTHON_UPLOAD_URL != ''
        env:
          TWINE_REPOSITORY_URL: ${{ vars.PYTHON_UPLOAD_URL }}
