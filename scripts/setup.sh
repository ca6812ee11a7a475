# Sourced by the other scripts. `prepare REQUIREMENT...` installs into the repository's .venv, once, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
  local stamp="$root/.venv/installed $*"
  [ -x "$root/.venv/bin/pip" ] || (cd "$root" && "${PYTHON:-python$(<.python-version)}" -m venv .venv)
  export PATH="$root/.venv/bin:$PATH"
  [ "$stamp" -nt "$root/pyproject.toml" ] && return
  (cd "$root" && pip install --editable "$@")
  touch "$stamp"
}
