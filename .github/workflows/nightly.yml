name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        work: [pretrained, sweep]
        shard: [1, 2]
    env:
      WORK: ${{ matrix.work }}
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Unpinned, since the point is to hear of what today's releases break.
      - run: pip install ".[models,sweep]"
      - name: Check this shard
        run: |
          case "$WORK" in
            pretrained) work=(suite benchmarks/pretrained.toml) ;;
            sweep) work=(sweep --jobs 2) ;;
          esac
          log="shards/$WORK-$SHARD.sarif"
          # The verdict is the next job's, against the baseline. This one only owes it a log.
          opcheck "${work[@]}" --shard "$SHARD/2" -o "$log" || test -f "$log"
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.work }}-${{ matrix.shard }}
          path: shards

  compare:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      actions: read
      contents: read
      security-events: write
    strategy:
      fail-fast: false
      matrix:
        work: [pretrained, sweep]
    env:
      WORK: ${{ matrix.work }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-${{ matrix.work }}-*
          merge-multiple: true
          path: shards
      - name: Compare with the baseline
        run: >-
          opcheck merge shards/*.sarif
          --baseline "reports/baselines/$WORK.sarif"
          -o nightly/log.sarif
          --junit nightly/junit.xml
          --markdown nightly/summary.md
          --github nightly/github.sarif
      - if: ${{ !cancelled() && hashFiles('nightly/summary.md') != '' }}
        run: cat nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      # The sweep's findings are upstream's, and have no line in this repository.
      - if: ${{ !cancelled() && matrix.work != 'sweep' && hashFiles('nightly/github.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: nightly/github.sarif
          category: opcheck-${{ matrix.work }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.work }}
          path: nightly
