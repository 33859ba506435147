#!/usr/bin/env bash
# Uses rushlight as others do, from a folder outside the checkout. Each argument is one of the functions below.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
environment=$checkout/.env
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$checkout/examples" "$checkout/models/if.onnx" .

activate() {
  export PATH=$environment/bin:$PATH CONDA_PREFIX=$environment CXX=$environment/bin/c++ CMAKE_GENERATOR=Ninja
  export CMAKE_PREFIX_PATH=$environment
}

build_example() {
  cmake -S examples -B out --log-level ERROR "$@" > /dev/null
  cmake --build out --target example_embed > log || { cat log; return 1; }
  out/example_embed if.onnx | grep '0.6, 0.8'
  rm -rf out
}

run_from_python() {
  "$1/bin/python" -c "import rushlight; print(rushlight.InferenceSession('if.onnx').run(None, {'x': [3, 4]}))" | grep '0.6, 0.8'
}

archive() {
  tar xf "$checkout/build/rushlight.tar.gz"
  env -i rushlight/bin/rushlight run if.onnx -i 'x=[3,4]' | grep '0.6, 0.8'
  if ldd rushlight/bin/rushlight | grep "$checkout"; then return 1; fi
}

find_package() (
  activate
  cmake --install "$checkout/build" --prefix first > /dev/null
  mv first moved
  moved/bin/rushlight --version
  if nm -DC --defined-only moved/lib/librushlight.so | grep -vE ' (\w+ (name )?for )?rushlight::'; then return 1; fi
  if grep -rE '#include <(onnx|google)' moved/include; then return 1; fi
  build_example -Drushlight_ROOT="$work/moved"
)

fetch_content() (
  activate
  build_example -DRUSHLIGHT_GIT_URL="file://$checkout"
)

wheel() (
  activate
  pip wheel --quiet --no-deps --no-build-isolation --wheel-dir wheels "$checkout"
  python -m venv --system-site-packages from_wheel
  from_wheel/bin/pip install --quiet wheels/*.whl
  run_from_python from_wheel
)

pip_git() (
  activate
  python -m venv --system-site-packages from_git
  from_git/bin/pip install --quiet "git+file://$checkout"
  run_from_python from_git
)

for check in "$@"; do
  echo "== $check"
  "$check"
done
