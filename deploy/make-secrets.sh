#!/bin/sh
# Writes a bearer token and two self-signed identities, the server's and the Dask cluster's.
#   make-secrets.sh FOLDER [HOST NAME OF THE SERVER ...]
set -eu
folder=${1:?usage: make-secrets.sh FOLDER [HOST NAME OF THE SERVER ...]}
shift
names=DNS:localhost,IP:127.0.0.1,DNS:eigenfold
for name in "$@"; do names=$names,DNS:$name; done

mkdir -m 700 "$folder" # fails if it exists, so that no secret is overwritten
cd "$folder"
identity() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 825 \
        -subj "/CN=eigenfold $1" -keyout "$1.key" -out "$1.crt" \
        -addext "subjectAltName=$2" -addext keyUsage=critical,digitalSignature,keyCertSign
}
identity server "$names"
identity dask DNS:dask
openssl rand -hex 32 >token
# The folder keeps other users out. Compose mounts the files with their modes, for another user to read.
chmod 644 ./*
