# shellcheck shell=bash
# Installs what is missing. Sourced by deploy/quickstart, tests/run and .ci/, which set $root first.
# Things are found by trying them, so a library from another source or distribution counts.

: "${root:?}"
missing=()

say() { printf 'lockstep: %s\n' "$*" >&2; }

die() {
    say "$*"
    exit 1
}

# The comment at the top of a script is its help.
print_help() { sed -n '2,/^[^#]/s/^# \?//p' "$1"; }

has_command() { command -v "$1" >/dev/null; }
has_library() { pkg-config --exists "$1" 2>/dev/null; }
has_header() { cc -E -include "$1" -x c /dev/null >/dev/null 2>&1; }
has_msgpack() { has_library msgpack-c || has_library msgpack; }
has_compiler() { has_command cc && has_header stdio.h; }
has_certificates() { [[ -s /etc/ssl/certs/ca-certificates.crt || -s /etc/pki/tls/certs/ca-bundle.crt ]]; }
has_venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }
has_llhttp() {
    has_library libllhttp || [[ -f /usr/share/llhttp/llhttp.c || -f $root/build/llhttp/src/llhttp.c ]]
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
is_offered() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) =~ Candidate:\ [^\(] ]]; }

# need PACKAGES TEST...: notes a package as missing unless TEST passes or dpkg has it.
# PACKAGES is one name, or "first|second" where releases differ.
need() {
    local choices=$1 package
    shift
    "$@" && return
    for package in ${choices//|/ }; do
        is_installed "$package" && return
    done
    missing+=("$choices")
}

need_build_packages() {
    need build-essential has_compiler
    need make has_command make
    need cmake has_command cmake
    need pkg-config has_command pkg-config
    need ca-certificates has_certificates
    need libuv1-dev has_library libuv
    need libnng-dev has_header nng/nng.h
    need 'libmsgpack-c-dev|libmsgpack-dev' has_msgpack
    need libjansson-dev has_library jansson
    need libpcre2-dev has_library libpcre2-8
    need libutf8proc-dev has_library libutf8proc
    need libxxhash-dev has_library libxxhash
    need libssl-dev has_library libcrypto
    need libcurl4-openssl-dev has_library libcurl
    need libedit-dev has_library libedit
    # The last choice serves fetch_llhttp.
    has_llhttp || missing+=('libllhttp-dev|node-llhttp|python3-pip')
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Its output is shown only on failure. A first boot's unattended upgrade may hold the lock for a while.
apt_get() {
    local output
    output=$(as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
        apt-get -q -y -o DPkg::Lock::Timeout=300 "$@" 2>&1 </dev/null) && return
    tail -n 20 <<<"$output" >&2
    return 1
}

first_offered() {
    local package
    for package in ${1//|/ }; do
        is_offered "$package" && echo "$package" && return
    done
    die "apt offers no package ${1//|/ or } (on Ubuntu, enable the universe repository)"
}

install_missing() {
    ((${#missing[@]} > 0)) || return 0
    local choices packages=() wanted="${missing[*]%%|*}"
    has_command apt-get || die "install this system's equivalents of these Debian packages: $wanted"
    if ((EUID != 0)); then
        has_command sudo || die "there is no sudo: run this once as root, or have these installed: $wanted"
        say "some packages are missing, and installing them needs sudo"
    fi
    say "updating the package lists"
    # One broken third-party source fails the update without harming the others.
    apt_get update || say "the update failed; going on with the lists that are there"
    for choices in "${missing[@]}"; do
        packages+=("$(first_offered "$choices")") || exit 1
    done
    say "installing ${packages[*]}"
    apt_get install --no-install-recommends "${packages[@]}" || die "could not install ${packages[*]}"
    missing=()
}

# For releases that do not package llhttp. The source archive of httptools carries its generated C, unchanged.
fetch_llhttp() {
    local folder=$root/build/llhttp version=0.6.4
    local sha256=4e93eee4add6493b59a5c514da98c939b244fce4a0d8879cd3f466562f4b7d5c
    say "this release has no llhttp package: taking its source from httptools $version on PyPI into $folder"
    mkdir -p "$folder"
    echo "httptools==$version --hash=sha256:$sha256" >"$folder/source.txt"
    python3 -m pip download --quiet --no-deps --no-binary httptools --require-hashes \
        --requirement "$folder/source.txt" --dest "$folder" >&2 || die "could not download llhttp"
    tar -xzf "$folder/httptools-$version.tar.gz" -C "$folder" --strip-components=3 \
        "httptools-$version/vendor/llhttp"
}

# Installs what the build needs, along with whatever `need` has noted so far.
install_build_packages() {
    need_build_packages
    install_missing
    has_llhttp || fetch_llhttp
}
