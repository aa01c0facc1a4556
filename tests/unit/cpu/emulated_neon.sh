#!/usr/bin/env bash
# Builds the kernels for 64-bit Arm and runs the conformance suite on NEON, with and without its dot products,
# under qemu-user. Every result must also have the bits that this machine gives.
#
# usage: emulated_neon.sh NATIVE-KERNEL-DIGEST BUILD-FOLDER
set -euo pipefail

native_digest=$1 build=$2
here=$(cd "$(dirname "$0")" && pwd)
root=$here/../../..

for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    if ! command -v "$tool" >/dev/null; then
        echo "skip: $tool is not installed"
        exit 77
    fi
done

cmake -S "$root" -B "$build" -G Ninja --log-level=WARNING \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DLOCKSTEP_SERVER=OFF -DLOCKSTEP_CUDA=OFF -DLOCKSTEP_TESTS=ON
cmake --build "$build" --target lockstep_cpu_conformance
aarch64-linux-gnu-gcc -static -I"$root" -o "$build/kernel_digest" "$here/kernel_digest.c" \
    "$build"/tests/kernels/liblockstep_{cpu_,}conformance.a "$build"/kernels/{cpu,reference}/*.a "$build"/common/*.a -lm

# Takes a set and prefixes of cases. The lines that are left out name the set.
compare() {
    "$native_digest" auto --size small "${@:2}" | grep -v '^hashed: ' >"$build/native.txt"
    qemu-aarch64 -cpu max "$build/kernel_digest" "$@" --size small | grep -v '^hashed: ' | tee "$build/$1.txt"
    diff "$build/native.txt" "$build/$1.txt"
}

compare neon
compare neon-dot cpu/product quantized/matmul/int quantized/grouped
