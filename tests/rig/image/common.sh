#!/bin/bash
# Shared by the build steps, which run in the cache directory.
set -euo pipefail

# The address that this machine's apt uses for a Debian suite.
mirror() {
    local uri
    # shellcheck disable=SC2016  # apt expands it, not the shell
    uri=$(apt-get indextargets --format '$(REPO_URI)' \
        "Codename: $1" 'Origin: Debian' | sort -u | sed -n 1p)
    echo "${uri:?apt does not know $1: run apt-get update}"
}

# bootstrap DIRECTORY PACKAGE...
bootstrap() {
    local target=$1 main security
    shift
    main=$(mirror bookworm)
    security=$(mirror bookworm-security)
    # A mount namespace, so that an interrupted build leaves no mount behind.
    unshare --mount mmdebstrap --variant=apt --include="$*" \
        --aptopt='APT::Sandbox::User "root"' \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook="${HOOK:-true}" \
        bookworm "$target" \
        "deb $main bookworm main" \
        "deb $main bookworm-backports main" \
        "deb $security bookworm-security main"
}
