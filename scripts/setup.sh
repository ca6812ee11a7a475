# Sourced by the other scripts. `prepare REQUIREMENT...` installs into the repository's .venv, once, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
  local stamp="$root/.venv/installed $*"
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  export PATH="$root/.venv/bin:$PATH"
  [ "$stamp" -nt "$root/pyproject.toml" ] && return
  # The versions that CI tests. A GPU build of torch brings its own Triton.
  pip install torch==2.13.0
  pip show --quiet triton 2>/dev/null || pip install "triton==3.6.0; sys_platform == 'linux'"
  (cd "$root" && pip install --editable "$@")
  touch "$stamp"
}
