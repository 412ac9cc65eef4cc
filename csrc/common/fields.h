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
    if (!PyTuple_Check(sequence) && !PyList_Check(sequence))
      throw std::invalid_argument("a kernel expected a tuple or a list");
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

// The value that a call gives for a keyword, or null. `expected` is the keyword's position in the declaration.
inline PyObject* find_keyword(PyObject* const* values, PyObject* keywords, PyObject* wanted, Py_ssize_t expected) {
  // Python interns the keywords in its source, so a call in the declared order needs no comparison of text.
  if (PyTuple_GET_ITEM(keywords, expected) == wanted) return values[expected];
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keywords); ++i)
    if (PyUnicode_Compare(PyTuple_GET_ITEM(keywords, i), wanted) == 0) return values[i];
  return nullptr;
}

// A function of Count keyword-only arguments. Body reads them in the order of `names`.
template <Index (*Body)(Fields), Py_ssize_t Count>
struct KeywordFunction {
  static inline PyObject* names[Count];

  static PyObject* call(PyObject*, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    if (positional != 0 || !keywords || PyTuple_GET_SIZE(keywords) != Count)
      return PyErr_Format(PyExc_TypeError, "this kernel takes %zd arguments, all by keyword", Count);
    PyObject* ordered[Count];
    for (Py_ssize_t i = 0; i < Count; ++i) {
      ordered[i] = find_keyword(values, keywords, names[i], i);
      if (!ordered[i]) return PyErr_Format(PyExc_TypeError, "this kernel needs the argument '%U'", names[i]);
    }
    try {
      return PyLong_FromLongLong(Body(Fields(ordered, Count)));
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }
};

// Adds a function that takes these keywords and returns an integer. lowshot_ext/_C.pyi gives their types.
template <Index (*Body)(Fields), Py_ssize_t Count>
void def_with_fields(pybind11::module_& module, const char* name, const char* const (&keywords)[Count]) {
  using Function = KeywordFunction<Body, Count>;
  for (Py_ssize_t i = 0; i < Count; ++i) Function::names[i] = PyUnicode_InternFromString(keywords[i]);
  const auto call = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Function::call));
  static PyMethodDef method{name, call, METH_FASTCALL | METH_KEYWORDS, nullptr};
  module.attr(name) = pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace lowshot
