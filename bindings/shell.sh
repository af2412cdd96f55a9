# What the build and test scripts share. Source it from bash.

# quietly COMMAND...: shows the output only if it fails, and then ends the script.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    printf '%s\nfailed: %s\n' "$output" "$*" >&2
    exit 1
}

# need PACKAGE...: on Debian, installs those that are missing.
need() {
    local missing=() package sudo=()
    command -v dpkg-query >/dev/null || return 0
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    echo "Installing ${missing[*]}"
    quietly "${sudo[@]}" apt-get update
    quietly "${sudo[@]}" apt-get install -y --no-install-recommends "${missing[@]}"
}
