// A quicker way from Python's arguments to the dispatcher than the general one of torch.ops.
#pragma once

#include <pybind11/pybind11.h>

#include <set>
#include <string>
#include <vector>

namespace torchops {

// Without their namespace and overloads.
std::set<std::string> operator_names();

// A function that calls the first of the operator's `overloads` whose schema takes its arguments
// exactly as they are: plain tensors, Python's numbers and strings, and lists of these. It leaves
// every other call to `general`, and so all conversions, overrides and errors of type.
pybind11::object direct_call(const std::string& name, const std::vector<std::string>& overloads,
                             const pybind11::object& general);

}  // namespace torchops
