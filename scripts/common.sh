# Sourced by the other scripts. All that it prints goes to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Installs those of the Debian packages named in the files that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "aliquot: this is not Debian or Ubuntu; install the packages of $* by hand" >&2
    return
  fi
  local wanted missing as_root=()
  mapfile -t wanted < <(sed 's/#.*//' "$@" | xargs -n 1 | sort -u)
  mapfile -t missing < <(
    dpkg-query -W -f '${db:Status-Abbrev}${Package}\n' "${wanted[@]}" 2>/dev/null |
      sed -n 's/^ii //p' | sort -u | comm -13 - <(printf '%s\n' "${wanted[@]}")
  )
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "aliquot: installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# build FOLDER TARGET [MESON OPTION]...: configures the folder once, and builds the target.
build() {
  local folder=$1 target=$2
  shift 2
  mkdir -p "$folder"
  # Several ranks of one job may start this at once.
  (
    flock 9
    [[ -f $folder/build.ninja ]] || meson setup "$folder" "$root" "$@"
    ninja -C "$folder" -j "$(nproc)" "$target" | sed '/^ninja: \(no work\|Entering\)/d'
  ) >&2 9>"$folder/.lock"
}
