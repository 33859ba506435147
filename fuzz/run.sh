#!/usr/bin/env bash
# Runs both fuzzers side by side for so many seconds. What they find is saved in build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p build/fuzz/model build/fuzz/values
cp models/*.onnx build/fuzz/model
build/bin/rushlight_tests '[ops],[coverage],[fast],[trace]' --seeds build/fuzz/model > /dev/null
.env/bin/python tests/differential/write_seeds.py build/fuzz/model
.env/bin/python fuzz/seeds.py build/fuzz/values

# Small tensors keep honest runs short, so that a long one is a finding.
export RUSHLIGHT_ALLOCATION_LIMIT=1000000
export ASAN_OPTIONS=detect_container_overflow=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
for name in model values; do
  build/sanitize/bin/fuzz_$name build/fuzz/$name -max_total_time="$1" -max_len=20000 -timeout=25 -rss_limit_mb=4096 \
    -artifact_prefix=build/fuzz/$name- 2> build/fuzz/$name.log &
done
status=0
for job in $(jobs -p); do wait "$job" || status=1; done
tail -n 3 build/fuzz/*.log
exit $status
