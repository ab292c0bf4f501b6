# shellcheck shell=bash
# The packages and Python environments of the tests and linters. Sourced with $root set.

# shellcheck source=deploy/build.sh
source "${root:?}/deploy/build.sh"

install_test_packages() {
    need libcmocka-dev has_library cmocka
    need g++ has_command c++
    need python3-venv has_venv
    need dpkg-dev has_command dpkg-shlibdeps
    need file has_command file
    need zsh has_command zsh
    need fish has_command fish
    install_build_packages
}

# make_venv FOLDER REQUIREMENTS...: does nothing while the interpreter and the requirements are unchanged.
make_venv() {
    local folder=$1 stamp file arguments=()
    shift
    stamp=$(python3 --version && echo "$folder" && cat "$@")
    [[ -x $folder/bin/python && -f $folder/stamp && $(<"$folder/stamp") == "$stamp" ]] && return
    say "installing Python packages into $folder"
    for file; do arguments+=(--requirement "$file"); done
    python3 -m venv --clear "$folder"
    "$folder/bin/python" -m pip install --no-compile --quiet --disable-pip-version-check "${arguments[@]}" >&2 ||
        die "could not install $*"
    echo "$stamp" >"$folder/stamp"
}
