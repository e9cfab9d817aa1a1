// The Python module. Importing it registers the operators; it binds only host-side helpers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/device.h"
#include "python/direct_call.h"
#include "trees/topology.h"

namespace py = pybind11;
using torchops::Topology;

namespace {

// torch.frombuffer wraps these, which spares this file PyTorch's Python headers.
template <class T>
py::bytearray bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("operator_names", &torchops::operator_names);
  module.def("direct_call", &torchops::direct_call);
  module.def("force_portable_kernels", &torchops::force_portable_kernels);
  module.def("instruction_set", [] {
    constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
    return kNames[static_cast<int>(torchops::instruction_set())];
  });

  using Numbers = Topology::Numbers;
  py::class_<Topology>(module, "Topology")
      .def(py::init<int64_t, Numbers, Numbers, Numbers>())
      .def("leaves", &Topology::leaves)
      .def("children", [](const Topology& self) { return bytes_of(self.children()); })
      .def("labels", [](const Topology& self) { return bytes_of(self.labels()); })
      .def("roots", [](const Topology& self) { return bytes_of(self.roots()); })
      .def("schedule", [](const Topology& self) { return bytes_of(self.schedule()); })
      .def("select",
           [](const Topology& self, const Numbers& trees) {
             Numbers leaf_origin;
             Topology chosen = self.select(trees, leaf_origin);
             return std::pair(std::move(chosen), bytes_of(leaf_origin));
           })
      .def(py::pickle(
          [](const Topology& self) {
            return std::tuple(self.leaves(), self.children(), self.labels(), self.roots());
          },
          [](const std::tuple<int64_t, Numbers, Numbers, Numbers>& state) {
            return std::make_from_tuple<Topology>(state);
          }));
  module.def("parse_trees", [](const std::vector<std::string>& lines) {
    std::vector<std::string> words;
    Topology topology = torchops::parse_trees(lines, words);
    return std::pair(std::move(topology), std::move(words));
  });
}
