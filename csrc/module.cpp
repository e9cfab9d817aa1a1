// The Python module. Importing it registers the operators; it binds only host-side helpers.
#include <pybind11/pybind11.h>

#include "core/device.h"

PYBIND11_MODULE(_C, module) {
  module.def("force_portable_kernels", &torchops::force_portable_kernels);
  module.def("instruction_set", [] {
    constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
    return kNames[static_cast<int>(torchops::instruction_set())];
  });
}
