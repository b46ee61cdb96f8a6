# Sourced by the other scripts, from the project's root. POSIX sh, because Alpine has no bash.

has() {
    command -v "$1" >/dev/null 2>&1
}

fail() {
    echo "$1" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif has sudo; then
        sudo "$@"
    else
        fail "Run this as root, then try again: $*"
    fi
}

# Usage: install_package DEBIAN_NAME [NAME_ELSEWHERE]
install_package() {
    package=${2:-$1}
    echo "$1 is missing: installing it with the system's package manager."
    if has apt-get; then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
    elif has dnf; then
        as_root dnf install -y "$package"
    elif has yum; then
        as_root yum install -y "$package"
    elif has apk; then
        as_root apk add "$package"
    elif has zypper; then
        as_root zypper --non-interactive install "$package"
    elif has pacman; then
        as_root pacman -S --noconfirm "$package"
    elif has brew; then
        brew install "$package"
    else
        fail "No known package manager was found. Install $1, then try again."
    fi
}

install_test_servers() {
    [ -n "${REDIS_SERVER:-}" ] || has redis-server || install_package redis-server redis
    has initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || install_package postgresql postgresql-server
    has pgbouncer || [ -x /usr/sbin/pgbouncer ] || install_package pgbouncer
    has openssl || install_package openssl
}

find_python() {
    for candidate in python3 python python3.15 python3.14 python3.13 python3.12 python3.11; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

create_venv() {
    python=${PYTHON:-$(find_python)} || fail "Python 3.11 or later is needed. Install it, or set PYTHON to it."
    # Debian and Ubuntu ship this part of the standard library separately.
    if has apt-get && "$python" -c 'import importlib.util as u, sys; sys.exit(bool(u.find_spec("ensurepip")))'; then
        install_package "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    fi
    "$python" -m venv --clear .venv
}

# Puts .venv first on the PATH, with the project, its extras and one dependency group installed.
enter_venv() {
    group=$1
    installed_from=.venv/installed-$group.toml
    if ! { [ -x .venv/bin/python ] && [ -x .venv/bin/pip ]; }; then
        create_venv
    fi
    PATH=$PWD/.venv/bin:$PATH
    if [ "$(cat "$installed_from" 2>/dev/null)" = "$(cat pyproject.toml)" ]; then
        return
    fi
    echo "Installing asyncguard and its '$group' dependencies into .venv."
    extras=$(python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"], sep=",")' <pyproject.toml)
    python -m pip install --quiet --upgrade 'pip>=25.1' # The first to have --group.
    python -m pip install --quiet --editable ".[$extras]" --group "$group"
    cp pyproject.toml "$installed_from"
}
