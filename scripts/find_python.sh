#!/bin/sh
# Prints the path of an interpreter of the version in .python-version. $1, if set, is the only candidate.
version=$(cat "$(dirname "$0")/../.python-version")

try_interpreter() {
  "$1" -c "import sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys.executable)" 2>/dev/null && exit 0
}

if [ -n "$1" ]; then
  try_interpreter "$1"
  echo "PYTHON=$1 is not Python $version, which whyserve's server requires. Unset PYTHON to search for one." >&2
  exit 1
fi
for candidate in "python$version" python3 python "$(uv python find "$version" 2>/dev/null)" \
  "$(pyenv prefix "$version" 2>/dev/null)/bin/python$version"; do
  try_interpreter "$candidate"
done
cat >&2 <<EOF
whyserve's server requires Python $version, as TensorFlow has no build for a later one. None was found on PATH.
Install it from python.org or with \`uv python install $version\`, or name it: make PYTHON=/path/to/python$version
EOF
exit 1
