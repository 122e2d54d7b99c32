name: GPU tests

# There is no pull_request trigger: it would run a fork's code on the self-hosted machine. A push
# to any branch needs write access, and its result shows on that branch's pull request.
on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.crate }}
    # The runner needs a Hopper GPU, an NVIDIA driver (580 or later), rustup (1.28 or later) and a C
    # compiler. The tests also load cuBLASLt, NVRTC and CUPTI, so its LD_LIBRARY_PATH must have them.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        crate: [mircuda, mircuda-ops, libmir-cuda, libmir-cli]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the toolchain of rust-toolchain.toml
        run: rustup toolchain install
      - run: cargo xtask gpu-test --package ${{ matrix.crate }}
        env:
          # Outside the checkout, which every job cleans, so that builds carry over.
          CARGO_TARGET_DIR: ${{ github.workspace }}/../target
