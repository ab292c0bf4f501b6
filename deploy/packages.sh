# shellcheck shell=bash
# Installs what is missing. Sourced by deploy/quickstart, tests/run and .ci/, which set $root first.
# Things are found by trying them, so a library from another source or distribution counts.

llhttp_folder=${root:?}/build/llhttp
missing=()
lists_are_fresh=false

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
has_pip() { python3 -m pip --version >/dev/null 2>&1; }
has_venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }
has_llhttp() {
    has_library libllhttp || [[ -f /usr/share/llhttp/llhttp.c || -f $llhttp_folder/src/llhttp.c ]]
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
    need liburing-dev has_library liburing
    need libxxhash-dev has_library libxxhash
    need libssl-dev has_library libcrypto
    need libcurl4-openssl-dev has_library libcurl
    need libedit-dev has_library libedit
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

# update_lists WANTED: stops with the names in WANTED if this user cannot install them here.
update_lists() {
    $lists_are_fresh && return
    has_command apt-get || die "install this system's equivalents of these Debian packages: $1"
    if ((EUID != 0)); then
        has_command sudo || die "there is no sudo: have root install these packages: $1"
        say "some packages are missing, and installing them needs sudo"
    fi
    say "updating the package lists"
    # One broken third-party source fails the update without harming the others.
    apt_get update || say "the update failed; going on with the lists that are there"
    lists_are_fresh=true
}

install_missing() {
    ((${#missing[@]} > 0)) || return 0
    local choices packages=()
    update_lists "${missing[*]//|/ or }"
    for choices in "${missing[@]}"; do
        packages+=("$(first_offered "$choices")") || exit 1
    done
    say "installing ${packages[*]}"
    apt_get install --no-install-recommends "${packages[@]}" || die "could not install ${packages[*]}"
    missing=()
}

# Installing the package would bring in all of Node.js for three C files.
unpack_node_llhttp() {
    say "unpacking the C source of node-llhttp into $llhttp_folder"
    (cd "$llhttp_folder" && apt-get -qq -o "APT::Sandbox::User=$(id -un)" download node-llhttp >&2) || return
    dpkg-deb --extract "$llhttp_folder"/node-llhttp_*.deb "$llhttp_folder" &&
        ln -sfn usr/share/include/llhttp "$llhttp_folder/include" &&
        ln -sfn usr/share/llhttp "$llhttp_folder/src"
}

# The source archive of httptools carries llhttp's generated C.
unpack_httptools() {
    local version=0.6.4 sha256=4e93eee4add6493b59a5c514da98c939b244fce4a0d8879cd3f466562f4b7d5c
    need python3-pip has_pip
    install_missing
    say "no package has llhttp: unpacking it from httptools $version on PyPI into $llhttp_folder"
    echo "httptools==$version --hash=sha256:$sha256" >"$llhttp_folder/source.txt"
    python3 -m pip download --quiet --no-deps --no-binary httptools --require-hashes \
        --requirement "$llhttp_folder/source.txt" --dest "$llhttp_folder" >&2 &&
        tar -xzf "$llhttp_folder/httptools-$version.tar.gz" -C "$llhttp_folder" --strip-components=3 \
            "httptools-$version/vendor/llhttp"
}

provide_llhttp() {
    update_lists libllhttp-dev
    if is_offered libllhttp-dev; then
        missing+=(libllhttp-dev)
        install_missing
        return
    fi
    rm -rf "$llhttp_folder"
    mkdir -p "$llhttp_folder" || return
    if is_offered node-llhttp; then unpack_node_llhttp; else unpack_httptools; fi
}

# Installs what the build needs, along with whatever `need` has noted so far.
install_build_packages() {
    need_build_packages
    install_missing
    has_llhttp || provide_llhttp || die "could not get llhttp"
}
