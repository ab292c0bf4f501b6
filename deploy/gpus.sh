# shellcheck shell=bash
# Which GPUs this machine can build for and run on. Sourced by deploy/build.sh.

pci_devices=/sys/bus/pci/devices
kfd=/dev/kfd

# has_card VENDOR: a display controller (class 03) or an accelerator (12), whether or not a driver knows it.
has_card() {
    local device
    for device in "$pci_devices"/*; do
        [[ -r $device/vendor && $(<"$device/vendor") == "$1" && $(<"$device/class") =~ ^0x(03|12) ]] && return
    done
    return 1
}

has_nvidia_card() { has_card 0x10de; }
has_amd_card() { has_card 0x1002; }
may_open() { [[ -r $1 && -w $1 ]]; }

find_nvcc() {
    PATH=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin:/opt/cuda/bin \
        command -v nvcc
}

# nvcc_knows NUMBER, as in 86.
nvcc_knows() { grep -qx "sm_$1" <<<"$("$(find_nvcc)" --list-gpu-code)"; }

# Looks where kernels/gpu/rocm.cmake does.
find_rocm() {
    local folder
    for folder in "${ROCM_PATH:-}" "$(hipconfig --rocmpath 2>/dev/null)" /opt/rocm /usr; do
        [[ $folder && -f $folder/include/hip/hip_runtime.h ]] && echo "$folder" && return
    done
    return 1
}

# Succeeds if the CUDA worker can be built and run here. Where there is a card but it cannot, says why.
can_use_cuda() {
    local capabilities capability best number needed="a newer CUDA"
    if ! capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
        has_nvidia_card && say "the NVIDIA card is not used: it has no working driver (nvidia-smi fails)." \
            "Install the driver and the CUDA toolkit, then run this again."
        return 1
    fi
    best=$(sort -n <<<"$capabilities" | tail -n 1)
    number=${best/./}
    if [[ ! $number =~ ^[0-9]+$ ]] || ((number < 61)); then
        say "the NVIDIA card is not used: it has compute capability $best, and Lockstep needs 6.1"
        return 1
    fi
    if ! find_nvcc >/dev/null; then
        say "the NVIDIA card is not used: there is no CUDA toolkit (nvcc). Install it from" \
            "https://developer.nvidia.com/cuda-downloads, then run this again."
        return 1
    fi
    for capability in $capabilities; do
        nvcc_knows "${capability/./}" && ((${capability/./} >= 61)) && return
    done
    ((number >= 75)) || needed="CUDA 12"
    say "the NVIDIA card is not used: $(find_nvcc) cannot build for sm_$number. Install $needed, point" \
        "CUDA_HOME at it, then run this again."
    return 1
}

# The same for the HIP worker.
can_use_hip() {
    has_amd_card || return
    if [[ ! -e $kfd ]]; then
        say "the AMD card is not used: it has no compute driver (there is no $kfd). Load amdgpu, or give a" \
            "container $kfd and /dev/dri, then run this again."
    elif ! may_open "$kfd"; then
        say "the AMD card is not used: you may not open $kfd. Join the group $(stat -c %G "$kfd"), log in" \
            "anew, then run this again."
    elif ! find_rocm >/dev/null; then
        say "the AMD card is not used: there is no ROCm. Install ROCm 6 or 7 from https://rocm.docs.amd.com" \
            "or set ROCM_PATH, then run this again."
    else
        return 0
    fi
    return 1
}

# Prints CUDA, HIP, both or neither, one a line.
usable_gpus() {
    if can_use_cuda; then echo CUDA; fi
    if can_use_hip; then echo HIP; fi
}
