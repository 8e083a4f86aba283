# shellcheck shell=bash
# Binaries for other machines: the objects of build/, which ccache still has, linked against glibc 2.28.
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

release_build=$root/build-package
machine=$(uname -m)

# Prints the folder of that glibc. Fails where there is none, and none can be fetched.
old_glibc() {
  local sysroot=${FASTMON_SYSROOT:-$release_build/glibc/$machine-conda-linux-gnu/sysroot}
  if [[ ! -d $sysroot && -z ${FASTMON_SYSROOT:-} ]]; then
    command -v micromamba >/dev/null || return
    say "Fetching glibc 2.28"
    # The C++ library is for the test that runs the command on that glibc.
    micromamba create --quiet --yes --prefix "$release_build/glibc" --channel conda-forge \
      "sysroot_linux-${machine/x86_/}=2.28" libstdcxx >&2 || return
  fi
  printf '%s\n' "$sysroot"
}

# The compiler's name is part of what ccache compares.
with_default_compilers() { CC=cc CXX=c++ "$@"; }

# pack_check FOLDER: the hardware check, with all that it runs. An earlier packed folder is replaced.
pack_check() {
  local folder build=$root/build sysroot component
  folder=$(realpath -m -- "$1")
  if [[ -e $folder && ! (-f $folder/check-gpu && -d $folder/lib/fastmon) && -n $(ls -A "$folder") ]]; then
    say "$1 holds other files. Name a new folder."
    exit 2
  fi

  "$root/scripts/build" product hardware_check
  if sysroot=$(old_glibc); then
    build=$release_build
    # A wheel's build leaves SKBUILD in the cache, which would install into the wheel.
    with_default_compilers cmake -S "$root" -B "$build" -G Ninja --log-level=WARNING -U SKBUILD \
      -D FASTMON_SYSROOT="$sysroot" -D FASTMON_TESTS=ON -D FASTMON_SANITIZERS=OFF >&2
    cmake --build "$build" --parallel "$(nproc)" --target product hardware_check >&2
  else
    say "Without micromamba or FASTMON_SYSROOT, the folder needs $(getconf GNU_LIBC_VERSION) or later"
  fi

  rm -rf "${folder:?}"/{bin,lib,share,examples,tests}
  for component in Unspecified bundle hardware_check; do
    cmake --install "$build" --prefix "$folder" --component "$component" --strip >/dev/null
  done
  say "Packed $(du -sm "$folder" | cut -f1) MiB. On the machine with the GPUs, run $1/check-gpu"
}
