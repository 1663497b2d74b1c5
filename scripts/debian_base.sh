#!/usr/bin/env bash
# Build the base image `localhost/debian-python` with debootstrap and buildah, for building the Dockerfile without an
# image registry. Run as root. The image trusts the CA certificates of this machine, which pip requires behind a proxy.
set -euo pipefail
run_buildah() { buildah --storage-driver vfs "$@"; }
root_directory=$(mktemp -d)
trap 'rm -rf --one-file-system "$root_directory"' EXIT
chmod 755 "$root_directory"

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root_directory"
rm -rf "$root_directory"/var/cache/apt/archives/*.deb "$root_directory"/var/lib/apt/lists/* \
    "$root_directory"/usr/share/{doc,man,locale}/*
cp /etc/ssl/certs/ca-certificates.crt "$root_directory/etc/ssl/certs/"
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' > "$root_directory/etc/pip.conf"

container=$(run_buildah from scratch)
run_buildah add --quiet "$container" "$root_directory" /
run_buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
run_buildah commit --quiet --rm --format docker "$container" debian-python
