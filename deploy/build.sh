# shellcheck shell=bash
# Configures and builds. Sourced by deploy/quickstart, tests/run and .ci/, which set $root first.

# shellcheck source=deploy/packages.sh
source "${root:?}/deploy/packages.sh"

find_nvcc() {
    PATH=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin:/opt/cuda/bin \
        command -v nvcc
}

# A display controller (class 03) from NVIDIA, whether or not a driver knows it.
has_nvidia_card() {
    local device
    for device in /sys/bus/pci/devices/*; do
        [[ -r $device/vendor && $(<"$device/vendor") == 0x10de && $(<"$device/class") == 0x03* ]] && return
    done
    return 1
}

# Succeeds if the CUDA worker can be built and run here. Where there is a card but it cannot, says why.
can_use_cuda() {
    local capabilities best
    if ! capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
        has_nvidia_card && say "there is an NVIDIA card, but no working driver (nvidia-smi fails), so the CPU" \
            "is used. Install the driver and the CUDA toolkit, then run this again."
        return 1
    fi
    best=$(sort -n <<<"$capabilities" | tail -n 1)
    if [[ ! $best =~ ^([89]|[1-9][0-9])\. ]]; then
        say "the NVIDIA card has compute capability $best and Lockstep needs 8.0, so the CPU is used"
        return 1
    fi
    find_nvcc >/dev/null && return
    say "there is an NVIDIA card, but no CUDA toolkit (nvcc), so the CPU is used. Install it from" \
        "https://developer.nvidia.com/cuda-downloads, then run this again."
    return 1
}

# configure FOLDER CMAKE_OPTION...
configure() {
    local folder=$1
    shift
    local options=("$@")
    if [[ ! -f $folder/CMakeCache.txt ]] && has_command ninja; then
        options+=(-G Ninja)
    fi
    if [[ -f $llhttp_folder/src/llhttp.c ]]; then
        options+=("-DLLHTTP_SOURCE_DIR=$llhttp_folder/src" "-DLLHTTP_HEADER_DIR=$llhttp_folder/include")
    fi
    # A worker left from an earlier build would still be found and started.
    if [[ " $* " == *" -DLOCKSTEP_CUDA=OFF "* ]]; then
        rm -f "$folder/bin/lockstep-worker-cuda"
    fi
    mkdir -p "$folder" || return
    cmake -S "$root" -B "$folder" "${options[@]}" >"$folder/configure.log" 2>&1 && return
    tail -n 30 "$folder/configure.log" >&2
    return 1
}

# build FOLDER CMAKE_OPTION...
build() {
    say "building in $1"
    configure "$@" &&
        cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2 </dev/null
}
