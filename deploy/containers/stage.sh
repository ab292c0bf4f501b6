#!/usr/bin/env bash
# Usage: deploy/containers/stage.sh cpu|cuda|rocm|mixed FOLDER [CMAKE_OPTION...]
#
# The Containerfile's build. Installs the programs in FOLDER/prefix, and lists in FOLDER/packages the
# packages that they need to run.
set -euo pipefail

root=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=deploy/build.sh
source "$root/deploy/build.sh"

# The names differ between releases. ROCm's libraries lie elsewhere, and come with its image.
packages_of() {
    local triplet library
    triplet=$(cc -print-multiarch)
    objdump --private-headers "$@" | awk '$1 == "NEEDED" { print $2 }' | sort -u | while read -r library; do
        [[ ! -e /usr/lib/$triplet/$library ]] || dpkg-query --search "*/$triplet/$library" || exit
    done | cut -d: -f1 | sort -u
}

(($# >= 2)) || { print_help "${BASH_SOURCE[0]}" >&2 && exit 2; }
case $1 in
cpu) gpus=() ;;
cuda) gpus=(CUDA) ;;
rocm) gpus=(HIP) ;;
mixed) gpus=(CUDA HIP) ;;
*) die "the flavor must be cpu, cuda, rocm or mixed, not '$1'" ;;
esac
staged=$2 build_dir=$root/build/image
mapfile -t options < <(worker_options "${gpus[@]}")

((${#gpus[@]} == 0)) || need g++ has_command c++
install_build_packages
build "$build_dir" "${options[@]}" "${@:3}" || die "the build failed"
cmake --install "$build_dir" --component programs --strip --prefix "$staged/prefix"
packages_of "$staged"/prefix/bin/* >"$staged/packages"
