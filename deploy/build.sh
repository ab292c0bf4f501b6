# shellcheck shell=bash
# Configures and builds. Sourced by deploy/quickstart, tests/run and .ci/, which set $root first.

# shellcheck source=deploy/packages.sh
source "${root:?}/deploy/packages.sh"
# shellcheck source=deploy/gpus.sh
source "$root/deploy/gpus.sh"

# configure FOLDER CMAKE_OPTION...
configure() {
    local folder=$1 kind
    shift
    local options=("$@")
    if [[ ! -f $folder/CMakeCache.txt ]] && has_command ninja; then
        options+=(-G Ninja)
    fi
    if [[ -f $llhttp_folder/src/llhttp.c ]]; then
        options+=("-DLLHTTP_SOURCE_DIR=$llhttp_folder/src" "-DLLHTTP_HEADER_DIR=$llhttp_folder/include")
    fi
    # A worker left from an earlier build would still be found and started.
    for kind in CUDA HIP; do
        [[ " $* " != *" -DLOCKSTEP_$kind=OFF "* ]] || rm -f "$folder/bin/lockstep-worker-${kind,,}"
    done
    mkdir -p "$folder" || return
    if ! cmake -S "$root" -B "$folder" "${options[@]}" >"$folder/configure.log" 2>&1; then
        tail -n 30 "$folder/configure.log" >&2
        return 1
    fi
    # These lines name the cards that are left out.
    sed -n '/^lockstep: /p' "$folder/configure.log" >&2
}

# build FOLDER CMAKE_OPTION...
build() {
    say "building in $1"
    configure "$@" &&
        cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2 </dev/null
}

# worker_options [CUDA] [HIP]: the CMake options for these GPU workers and no other, one a line.
worker_options() {
    local kind
    for kind in CUDA HIP; do
        if [[ " $* " == *" $kind "* ]]; then echo "-DLOCKSTEP_$kind=ON"; else echo "-DLOCKSTEP_$kind=OFF"; fi
    done
}

# build_workers FOLDER [CUDA] [HIP]
build_workers() {
    local options
    mapfile -t options < <(worker_options "${@:2}")
    build "$1" "${options[@]}"
}

# build_for_this_machine FOLDER: with the workers of all usable GPUs, less those that fail to build.
build_for_this_machine() {
    local kinds kind
    mapfile -t kinds < <(usable_gpus)
    if ((${#kinds[@]} > 0)); then
        say "the GPU kernels take a few minutes to compile the first time"
        build_workers "$1" "${kinds[@]}" && return
        if ((${#kinds[@]} > 1)); then
            for kind in "${kinds[@]}"; do
                build_workers "$1" "$kind" || continue
                say "the build with both GPU workers failed (see above), so only $kind is used"
                return
            done
        fi
        say "the GPU build failed (see above), so the CPU is used"
    fi
    build_workers "$1"
}
