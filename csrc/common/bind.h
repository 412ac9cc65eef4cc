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
  operator T*() const { return reinterpret_cast<T*>(value); }
};

// A CUDA device and stream.
using StreamTuple = std::tuple<int, std::uintptr_t>;

template <class Struct, class Tuple>
Struct from_tuple(const Tuple& tuple) {
  return std::apply([](auto... fields) { return Struct{fields...}; }, tuple);
}

// Calls body with a float or a double, for its type.
template <class Body>
auto with_real(bool is_double, Body body) { return is_double ? body(double{}) : body(float{}); }

void bind_covariance(pybind11::module_& module);
void bind_orthogonality(pybind11::module_& module);
void bind_prototypes(pybind11::module_& module);
void bind_gpu_prototypes(pybind11::module_& module);

}  // namespace lowshot

template <>
struct pybind11::detail::type_caster<lowshot::Address> {
  PYBIND11_TYPE_CASTER(lowshot::Address, const_name("Tensor | None"));

  bool load(handle source, bool) {
    static const handle data_ptr = PyUnicode_InternFromString("data_ptr");
    if (source.is_none()) return true;
    // pybind11 would build a bound method and a tuple for each of a call's many tensors.
    const object address = reinterpret_steal<object>(PyObject_CallMethodNoArgs(source.ptr(), data_ptr.ptr()));
    if (!address) throw error_already_set();
    value.value = address.cast<std::uintptr_t>();
    return true;
  }
};
