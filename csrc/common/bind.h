// Helpers for the bind.cpp files. Python checks and allocates everything, then passes addresses.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "common/base.h"

namespace lowshot {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

// A tensor's data_ptr(), which converts to whichever pointer type is asked for. None is null.
struct Address {
  std::uintptr_t value = 0;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

inline Address address_of(PyObject* tensor) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  if (tensor == Py_None) return {};
  // pybind11 would build a bound method and a tuple for each of a call's many tensors.
  const auto address = pybind11::reinterpret_steal<pybind11::object>(PyObject_CallMethodNoArgs(tensor, data_ptr));
  if (!address) throw pybind11::error_already_set();
  return {reinterpret_cast<std::uintptr_t>(PyLong_AsVoidPtr(address.ptr()))};
}

template <class Struct, class Tuple>
Struct from_tuple(const Tuple& tuple) {
  return std::apply([](auto... fields) { return Struct{fields...}; }, tuple);
}

// Calls body with a float or a double, for its type.
template <class Body>
auto with_real(bool is_double, Body body) {
  return is_double ? body(double{}) : body(float{});
}

void bind_covariance(pybind11::module_& module);
void bind_orthogonality(pybind11::module_& module);
void bind_prototypes(pybind11::module_& module);
void bind_gpu_prototypes(pybind11::module_& module);

}  // namespace lowshot

template <>
struct pybind11::detail::type_caster<lowshot::Address> {
  PYBIND11_TYPE_CASTER(lowshot::Address, const_name("Tensor | None"));

  bool load(handle source, bool) {
    value = lowshot::address_of(source.ptr());
    return true;
  }
};
