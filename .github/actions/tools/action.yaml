name: tools
description: What the scripts need in the Rust image. They install the rest themselves.
runs:
  using: composite
  steps:
    - run: .ci/prepare
      shell: bash
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: /usr/local/bin/micromamba
        init-shell: none
        post-cleanup: none
