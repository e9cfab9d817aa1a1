#!/bin/sh
# Builds a copy of the checkout for the CPU with GCC's AddressSanitizer and UBSan, and runs its tests.
# Arguments go to pytest.
set -eu
copy=build/sanitize
mkdir -p $copy
# Only the objects stay, or a source that the checkout has lost would still be compiled.
find $copy -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +

git ls-files --cached --others --exclude-standard | xargs cp --parents --preserve=timestamps -t $copy
cd $copy

TORCHOPS_CPU_ONLY=1 TORCHOPS_SANITIZE=1 python setup.py -q build_ext --inplace

# Python is not built with the sanitizer, so it must be loaded first, beside the library whose
# exceptions it intercepts. Python also frees little when it exits.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=3000 \
  OMP_WAIT_POLICY=passive \
  python -m pytest -q --capture=sys -m "not cuda" "$@"
