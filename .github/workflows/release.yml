name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      # The image's first stage links against an old glibc, so the packages suit any distribution.
      - run: docker build -f packaging/Containerfile --target build -t build .
      - run: docker cp "$(docker create build)":/src/target/release bin
      - run: packaging/build.sh bin packages
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: packages
  publish:
    needs: packages
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum gpushim* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes gpushim* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
