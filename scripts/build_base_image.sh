#!/usr/bin/env bash
# Makes an image NAME that can stand in for python:slim, on a machine that reaches Debian's packages
# but no image registry. It needs root, debootstrap and podman. Then run
# `make test-image BASE_IMAGE=NAME`.
#
# On a host with hybrid cgroups, set `runtime = "runc"` in Podman's containers.conf. If Podman may
# not raise its resource limits, set `default_ulimits` there too.
set -euo pipefail
name=${1:?usage: build_base_image.sh NAME}
certificates=/etc/ssl/certs/ca-certificates.crt

root=$(mktemp --directory)
# If debootstrap is interrupted, /proc may still be mounted in there.
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

debootstrap --variant=minbase --include=ca-certificates,python3-dev,python3-venv trixie "$root"
# Debian's own Python has no `python` command, and does not let pip install into it.
chroot "$root" python3 -m venv /opt/python
# The image trusts what this machine trusts, so that it can use the same package mirrors.
cp "$certificates" "$root$certificates"
rm "$root"/var/cache/apt/archives/*.deb

tar --create --directory "$root" . | podman import \
    --change "ENV PATH=/opt/python/bin:/usr/sbin:/usr/bin" \
    --change "ENV PIP_CERT=$certificates" \
    --change "ENV SSL_CERT_FILE=$certificates" \
    - "$name"
