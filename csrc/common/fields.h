// Bindings for calls so short that pybind11's conversions would take longer than the kernel.
#pragma once

#include "common/bind.h"

namespace lowshot {

// Reads a call's arguments, or the items of a tuple or list among them, in order.
// Braced lists are evaluated from left to right, so a struct can be read in one expression.
class Fields {
 public:
  Fields(PyObject* const* first, Py_ssize_t count) : next(first), end(first + count) {}

  bool empty() const { return next == end; }
  bool flag() { return take() == Py_True; }
  Index integer() { return checked(PyLong_AsLongLong(take())); }
  double real() { return checked(PyFloat_AsDouble(take())); }
  Address address() { return address_of(take()); }

  // None reads as no items.
  Fields items() {
    PyObject* sequence = take();
    if (sequence == Py_None) return {nullptr, 0};
    if (!PyTuple_Check(sequence) && !PyList_Check(sequence)) throw std::invalid_argument("a kernel expected a tuple or a list");
    return {PySequence_Fast_ITEMS(sequence), PySequence_Fast_GET_SIZE(sequence)};
  }

 private:
  PyObject *const *next, *const *end;

  PyObject* take() {
    if (empty()) throw std::invalid_argument("a kernel was given too few arguments");
    return *next++;
  }

  template <class Number>
  static Number checked(Number value) {
    if (value == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
    return value;
  }
};

// Lets other Python threads run for as long as it lives.
class GilReleased {
 public:
  ~GilReleased() { PyEval_RestoreThread(state); }

 private:
  PyThreadState* state = PyEval_SaveThread();
};

template <Index (*Body)(Fields)>
PyObject* call_with_fields(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return PyLong_FromLongLong(Body(Fields(arguments, count)));
  } catch (pybind11::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Adds a function that takes positional arguments and returns an integer.
template <Index (*Body)(Fields)>
void def_with_fields(pybind11::module_& module, const char* name) {
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_with_fields<Body>)), METH_FASTCALL, nullptr};
  module.attr(name) = pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace lowshot
