#include "python/direct_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace torchops {
namespace {

namespace py = pybind11;
using c10::IValue;
using c10::TypeKind;
using Stack = std::vector<IValue>;

// Each of these appends to the stack and returns true, if the object has exactly such a type.
bool push_integer(PyObject* object, Stack& stack) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  stack.emplace_back(static_cast<int64_t>(PyLong_AsLongLongAndOverflow(object, &overflow)));
  return overflow == 0;
}

bool push_item(TypeKind kind, PyObject* object, Stack& stack) {
  const bool takes_float = kind == TypeKind::FloatType || kind == TypeKind::NumberType;
  if (kind == TypeKind::TensorType && THPVariable_CheckExact(object)) {
    stack.emplace_back(THPVariable_Unpack(object));
  } else if (kind == TypeKind::BoolType && PyBool_Check(object)) {
    stack.emplace_back(object == Py_True);
  } else if (kind == TypeKind::StringType && PyUnicode_CheckExact(object) &&
             PyUnicode_IS_ASCII(object)) {
    stack.emplace_back(std::string(static_cast<const char*>(PyUnicode_DATA(object)),
                                   PyUnicode_GET_LENGTH(object)));
  } else if (takes_float && PyFloat_CheckExact(object)) {
    stack.emplace_back(PyFloat_AS_DOUBLE(object));
  } else if ((takes_float || kind == TypeKind::IntType) && push_integer(object, stack)) {
    if (kind == TypeKind::FloatType) stack.back() = static_cast<double>(stack.back().toInt());
  } else {
    return false;
  }
  return true;
}

class Parameter {
 public:
  explicit Parameter(const c10::Argument& argument)
      : argument_(argument), name_(py::str(argument.name())), item_(argument.type()) {
    optional_ = item_->kind() == TypeKind::OptionalType;
    if (optional_) item_ = item_->containedType(0);
    listed_ = item_->kind() == TypeKind::ListType;
    if (listed_) item_ = item_->containedType(0);
  }

  bool is_named(PyObject* name) const { return PyUnicode_Compare(name, name_.ptr()) == 0; }
  bool is_positional() const { return !argument_.kwarg_only(); }

  // Null stands for an argument that was left out.
  bool push(PyObject* object, Stack& stack) const {
    if (object == nullptr) {
      const std::optional<IValue>& usual = argument_.default_value();
      if (usual) stack.push_back(*usual);
      return usual.has_value();
    }
    if (object == Py_None && optional_) {
      stack.emplace_back();
      return true;
    }
    return listed_ ? push_list(object, stack) : push_item(item_->kind(), object, stack);
  }

 private:
  // A list of stated length also takes one number for all its items.
  bool push_list(PyObject* object, Stack& stack) const {
    const bool sequence = PyTuple_Check(object) || PyList_CheckExact(object);
    const Py_ssize_t count = sequence ? Py_SIZE(object) : argument_.N().value_or(-1);
    if (count < 0) return false;
    c10::impl::GenericList list(item_);
    list.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* item = sequence ? PySequence_Fast_GET_ITEM(object, i) : object;
      if (!push_item(item_->kind(), item, stack)) return false;
      list.push_back(std::move(stack.back()));
      stack.pop_back();
    }
    stack.emplace_back(std::move(list));
    return true;
  }

  const c10::Argument& argument_;
  py::object name_;
  c10::TypePtr item_;
  bool optional_, listed_;
};

// As Python passes them: the values of `names`, a tuple or null, follow the positional ones.
struct Arguments {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* names;
};

class Overload {
 public:
  explicit Overload(const c10::OperatorHandle& handle) : handle_(handle) {
    for (const c10::Argument& argument : handle.schema().arguments())
      parameters_.emplace_back(argument);
  }

  bool fill(const Arguments& given, Stack& stack) const {
    const Py_ssize_t named = given.names == nullptr ? 0 : PyTuple_GET_SIZE(given.names);
    Py_ssize_t used = 0;
    stack.clear();
    stack.reserve(parameters_.size());
    for (const Parameter& parameter : parameters_) {
      const bool placed = used < given.positional;
      PyObject* object = placed ? given.values[used] : nullptr;
      for (Py_ssize_t n = 0; n < named && object == nullptr; ++n) {
        if (parameter.is_named(PyTuple_GET_ITEM(given.names, n)))
          object = given.values[given.positional + n];
      }
      used += object == nullptr ? 0 : 1;
      if ((placed && !parameter.is_positional()) || !parameter.push(object, stack)) return false;
    }
    return used == given.positional + named;
  }

  PyObject* call(Stack& stack) const {
    // Dropping a tensor's last reference but Python's takes the lock, so these outlast the call.
    const c10::SmallVector<IValue, 16> arguments(stack.begin(), stack.end());
    {
      const py::gil_scoped_release unlocked;
      handle_.callBoxed(&stack);
    }
    if (stack.empty()) Py_RETURN_NONE;
    const auto wrap = [](IValue& result) {
      PyObject* tensor = THPVariable_Wrap(result.isNone() ? at::Tensor() : result.toTensor());
      if (tensor == nullptr) throw py::error_already_set();
      return tensor;
    };
    if (stack.size() == 1) return wrap(stack[0]);
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) PyTuple_SET_ITEM(results.ptr(), i, wrap(stack[i]));
    return results.release().ptr();
  }

 private:
  c10::OperatorHandle handle_;
  std::vector<Parameter> parameters_;
};

struct DirectCall {
  std::string name, documentation;
  std::vector<Overload> overloads;
  py::object general;
  PyMethodDef method{};
};

PyObject* call(PyObject* capsule, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  const auto& self = *static_cast<const DirectCall*>(PyCapsule_GetPointer(capsule, nullptr));
  HANDLE_TH_ERRORS
  if (!at::impl::torch_function_mode_enabled()) {
    Stack stack;
    for (const Overload& overload : self.overloads) {
      if (overload.fill({values, positional, names}, stack)) return overload.call(stack);
    }
  }
  END_HANDLE_TH_ERRORS
  return PyObject_Vectorcall(self.general.ptr(), values, positional, names);
}

}  // namespace

std::set<std::string> operator_names() {
  std::set<std::string> names;
  for (const c10::OperatorName& each : c10::Dispatcher::singleton().getAllOpNames()) {
    if (each.getNamespace() == "torchops") names.insert(each.name.substr(each.name.rfind(':') + 1));
  }
  return names;
}

py::object direct_call(const std::string& name, const std::vector<std::string>& overloads,
                       const py::object& general) {
  auto owned = std::make_unique<DirectCall>();
  DirectCall& self = *owned;
  self.name = name;
  self.documentation = py::str(general.attr("__doc__"));
  self.general = general;
  for (const std::string& overload : overloads) {
    self.overloads.emplace_back(c10::Dispatcher::singleton().findSchemaOrThrow(
        ("torchops::" + name).c_str(), overload.c_str()));
  }
  self.method = {self.name.c_str(),
                 reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                 METH_FASTCALL | METH_KEYWORDS, self.documentation.c_str()};
  const py::capsule capsule(owned.release(),
                            [](void* data) { delete static_cast<DirectCall*>(data); });
  PyObject* function =
      PyCFunction_NewEx(&self.method, capsule.ptr(), general.attr("__module__").ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace torchops
