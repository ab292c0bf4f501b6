# shellcheck shell=bash
# GPU compilers for a machine that has none. Sourced after tests/environment.sh.

# NVIDIA's compiler and runtime from PyPI, into build/. CMake looks for the libraries in lib64.
provide_nvcc() {
    find_nvcc >/dev/null && return
    (make_venv "${root:?}/build/venv-cuda" "$root/.ci/requirements-cuda.txt") || return
    CUDA_HOME=$(echo "$root"/build/venv-cuda/lib/python*/site-packages/nvidia/cu13)
    export CUDA_HOME
    ln -sfn lib "$CUDA_HOME/lib64"
}

has_rocm_6() {
    local rocm
    rocm=$(find_rocm) && grep -qE '^#define HIP_VERSION_MAJOR ([6-9]|[1-9][0-9])' "$rocm/include/hip/hip_version.h"
}

# Without ROCm 6 or later: Debian's clang and HIP runtime, and device libraries from conda-forge, since Debian's
# do not know the newer cards. Sets rocm_options, for CMake.
provide_rocm() {
    local libraries=$root/build/rocm-device-libs
    rocm_options=()
    has_rocm_6 && return
    if [[ ! -f $libraries/lib/amdgcn/bitcode/ocml.bc ]]; then
        has_command micromamba || { say "ROCm's device libraries need micromamba to be installed" && return 1; }
        say "installing ROCm's device libraries into $libraries"
        micromamba create --quiet --yes --prefix "$libraries" --channel conda-forge --no-deps \
            rocm-device-libs=6.4.3 >&2 || return
    fi
    (
        need clang-19 has_command clang++-19
        need lld-19 has_command ld.lld-19
        need clang-tools-19 has_command clang-offload-bundler-19
        need llvm-19 has_command llvm-objcopy-19
        need libamdhip64-dev test -f /usr/include/hip/hip_runtime.h
        install_missing
    ) || return
    # shellcheck disable=SC2034 # the caller's
    rocm_options=(-DROCM_PATH=/usr -DCMAKE_HIP_COMPILER=clang++-19
        "-DLOCKSTEP_HIP_DEVICE_LIBS=$libraries/lib/amdgcn/bitcode")
}
