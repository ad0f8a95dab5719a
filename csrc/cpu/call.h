// What the Python entry points share: how they read their arguments, and how they run a kernel.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "factors.h"
#include "polar.h"

namespace bures {

// Converters for "O&".

inline int to_address(PyObject* object, void* out) {
  *static_cast<void**>(out) = PyLong_AsVoidPtr(object);
  return !PyErr_Occurred();
}

inline int to_tensor(PyObject* object, void* out) {
  void* data;
  int is_double, is_transposed;
  long long rows, columns;
  if (!PyArg_ParseTuple(object, "O&ppLL", to_address, &data, &is_double, &is_transposed, &rows, &columns)) return 0;
  *static_cast<Tensor*>(out) = {data, is_double != 0, is_transposed != 0, rows, columns};
  return 1;
}

inline int to_batch(PyObject* object, void* out) {
  Batch& x = *static_cast<Batch*>(out);
  int center;
  if (!PyArg_ParseTuple(object, "O&O&O&O&pdd", to_tensor, &x.values, to_address, &x.mean, to_address, &x.norms,
                        to_address, &x.trace, &center, &x.eps, &x.weight))
    return 0;
  x.center = center;
  return 1;
}

inline int to_factor(PyObject* object, void* out) {
  Factor& factor = *static_cast<Factor*>(out);
  long long d;
  if (!PyArg_ParseTuple(object, "O&O&L", to_address, &factor.r, to_address, &factor.pivots, &d)) return 0;
  factor.d = d;
  return 1;
}

inline int to_schedule(PyObject* object, void* out) {
  const char* bytes = PyBytes_AsString(object);
  if (!bytes) return 0;
  const Index length = PyBytes_Size(object) / (3 * sizeof(double));
  *static_cast<Schedule*>(out) = {reinterpret_cast<const double (*)[3]>(bytes), length};
  return 1;
}

// A struct of 8-byte numbers, from its bytes.
template <class Struct>
int to_struct(PyObject* object, void* out) {
  const char* bytes = PyBytes_AsString(object);
  if (!bytes) return 0;
  if (PyBytes_Size(object) != sizeof(Struct)) {
    PyErr_SetString(PyExc_RuntimeError, "the C++ kernels are out of date: install bures_ops again");
    return 0;
  }
  std::memcpy(out, bytes, sizeof(Struct));
  return 1;
}

inline PyObject* none_if(bool finished) { return finished ? Py_NewRef(Py_None) : nullptr; }

struct Call {
  int threads;
  long long entries;
  bool listens = true;  // for Ctrl-C

  // A large result is fresh from the system, and its page faults can cost as much as computing it.
  void expect(const Tensor& result) const {
    prefer_huge_pages(result.data, entries * result.rows * result.columns * (result.is_double ? 8 : 4));
  }
  void expect(const Factor& result) const { expect(Tensor{result.r, true, false, result.d, result.d}); }

  // `work` is one entry's float32 operations, or what it costs in them.
  template <class Kernel>
  PyObject* run(double work, double phases, Kernel kernel) const {
    return none_if(finishes(work, phases, kernel));
  }

  // If not, a Python error is set.
  template <class Kernel>
  bool finishes(double work, double phases, Kernel kernel) const {
    PyThreadState* state = PyEval_SaveThread();
    auto handler_raised = [&] {
      if (!listens) return false;
      PyEval_RestoreThread(state);
      const bool raised = PyErr_CheckSignals() != 0;
      state = PyEval_SaveThread();
      return raised;
    };
    Interruption interruption(handler_raised);
    const bool finished = run_entries(entries, threads, work, phases, interruption, kernel);
    PyEval_RestoreThread(state);
    if (interruption.happened()) return false;
    if (!finished) PyErr_SetString(PyExc_MemoryError, "bures_ops could not allocate its working memory");
    return finished;
  }
};

// A pass over memory, in operations per element.
constexpr double kPass = 30;

inline double elements(const Tensor& t) { return double(t.rows) * t.columns; }

template <class Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

}  // namespace bures
