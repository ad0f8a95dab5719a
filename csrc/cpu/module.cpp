// The Python entry points. They take addresses and sizes, so the build needs no torch; bures_ops/backends/cpp.py
// is their only caller. Each begins with the number of threads and of batch entries.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "gradient.h"
#include "solve.h"
#include "sylvester.h"

namespace {

using namespace bures;

// Converters for "O&".

int to_address(PyObject* object, void* out) {
  *static_cast<void**>(out) = PyLong_AsVoidPtr(object);
  return !PyErr_Occurred();
}

int to_tensor(PyObject* object, void* out) {
  void* data;
  int is_double, is_transposed;
  long long rows, columns;
  if (!PyArg_ParseTuple(object, "O&ppLL", to_address, &data, &is_double, &is_transposed, &rows, &columns)) return 0;
  *static_cast<Tensor*>(out) = {data, is_double != 0, is_transposed != 0, rows, columns};
  return 1;
}

int to_batch(PyObject* object, void* out) {
  Batch& x = *static_cast<Batch*>(out);
  int center;
  if (!PyArg_ParseTuple(object, "O&O&O&O&pdd", to_tensor, &x.values, to_address, &x.mean, to_address, &x.norms,
                        to_address, &x.trace, &center, &x.eps, &x.weight))
    return 0;
  x.center = center;
  return 1;
}

int to_factor(PyObject* object, void* out) {
  Factor& factor = *static_cast<Factor*>(out);
  long long d;
  if (!PyArg_ParseTuple(object, "O&O&L", to_address, &factor.r, to_address, &factor.pivots, &d)) return 0;
  factor.d = d;
  return 1;
}

int to_schedule(PyObject* object, void* out) {
  const char* bytes = PyBytes_AsString(object);
  if (!bytes) return 0;
  const Index length = PyBytes_Size(object) / (3 * sizeof(double));
  *static_cast<Schedule*>(out) = {reinterpret_cast<const double(*)[3]>(bytes), length};
  return 1;
}

PyObject* none_if(bool finished) { return finished ? Py_NewRef(Py_None) : nullptr; }

struct Call {
  int threads;
  long long entries;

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

double elements(const Tensor& t) { return double(t.rows) * t.columns; }

template <class Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

PyObject* py_matmul(PyObject*, PyObject* args) {
  Call call;
  Tensor a, b, out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_tensor, &a, to_tensor, &b, to_tensor, &out))
    return nullptr;
  call.expect(out);
  return call.run(2 * elements(out) * (a.width() + kPass), 2, [&](const Team& team, Index i) {
    multiply_into(team, {a.entry(i)}, {b.entry(i)}, out.entry(i));
  });
}

PyObject* py_prepare(PyObject*, PyObject* args) {
  Call call;
  Batch sides[2];
  if (!PyArg_ParseTuple(args, "iLO&O&", &call.threads, &call.entries, to_batch, sides, to_batch, sides + 1))
    return nullptr;
  call.entries *= 2;
  return call.run(kPass * (elements(sides[0].values) + elements(sides[1].values)), 3,
                  [&](const Team& team, Index i) { prepare(team, sides[i % 2].entry(i / 2)); });
}

bool run_cross(Call call, const Batch& x, const Batch& y, const Tensor& out) {
  const double work = 2 * elements(out) * x.values.columns + kPass * (elements(x.values) + elements(y.values));
  return call.finishes(work, 2, [&](const Team& team, Index i) {
    Scratch scratch(team);
    const Source left = unit_rows(team, scratch, x.entry(i)), right = unit_rows(team, scratch, y.entry(i));
    multiply_into(team, left, right.flipped(), out.entry(i));
  });
}

PyObject* py_cross(PyObject*, PyObject* args) {
  Call call;
  Batch x, y;
  Tensor out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_batch, &x, to_batch, &y, to_tensor, &out))
    return nullptr;
  return none_if(run_cross(call, x, y, out));
}

PyObject* py_factor(PyObject*, PyObject* args) {
  Call call;
  Batch sides[2];
  Factor out[2];
  Cutoff cutoff;
  if (!PyArg_ParseTuple(args, "iLO&O&(dd)O&O&", &call.threads, &call.entries, to_batch, sides, to_batch, sides + 1,
                        &cutoff.own, &cutoff.largest, to_factor, out, to_factor, out + 1))
    return nullptr;
  call.expect(out[0]), call.expect(out[1]);
  call.entries *= 2;
  const double d = out[0].d, work = (elements(sides[0].values) + elements(sides[1].values) + 3 * d * d) * (d + kPass);
  return call.run(work, 2 + d / 32, [&](const Team& team, Index i) {
    factor_batch(team, sides[i % 2].entry(i / 2), cutoff, out[i % 2].entry(i / 2));
  });
}

PyObject* py_cholesky(PyObject*, PyObject* args) {
  Call call;
  Tensor a;
  Cutoff cutoff;
  Factor out;
  if (!PyArg_ParseTuple(args, "iLO&(dd)O&", &call.threads, &call.entries, to_tensor, &a, &cutoff.own, &cutoff.largest,
                        to_factor, &out))
    return nullptr;
  call.expect(out);
  return call.run(3 * elements(a) * (out.d + kPass), 2 + out.d / 32,
                  [&](const Team& team, Index i) { factor_matrix(team, a.entry(i), cutoff, out.entry(i)); });
}

PyObject* py_checked_cholesky(PyObject*, PyObject* args) {
  Call call;
  Tensor a;
  Cutoff cutoff;
  double lift, limit;
  Factor out;
  if (!PyArg_ParseTuple(args, "iLO&(dd)ddO&", &call.threads, &call.entries, to_tensor, &a, &cutoff.own, &cutoff.largest,
                        &lift, &limit, to_factor, &out))
    return nullptr;
  call.expect(out);
  return call.run(3 * elements(a) * (out.d + kPass), 2 + out.d / 32, [&](const Team& team, Index i) {
    checked_cholesky(team, a.entry(i), cutoff, lift, limit, out.entry(i));
  });
}

PyObject* py_solve(PyObject*, PyObject* args) {
  Call call;
  Factor factor;
  Tensor b;
  double* out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_factor, &factor, to_tensor, &b, to_address,
                        &out))
    return nullptr;
  call.expect(Tensor{out, true, false, b.rows, b.columns});
  return call.run(3 * elements(b) * (factor.d + kPass), 2, [&](const Team& team, Index i) {
    solve(team, factor.entry(i), b.entry(i), out + i * factor.d * b.columns);
  });
}

// `then(team, entry)` follows each polar factor, while that is in cache.
template <class Then>
PyObject* run_polar(Call call, const Tensor& m, Schedule schedule, bool trim, const Tensor& out, Then then) {
  call.expect(out);
  const double work = (m.is_double ? 8 : 4) * elements(m) * std::min(m.rows, m.columns) * schedule.length;
  return call.run(work, 3 * schedule.length, [&](const Team& team, Index i) {
    m.visit([&](auto* data) { polar<Pointee<decltype(data)>>(team, m.entry(i), out.entry(i), schedule, trim); });
    then(team, i);
  });
}

PyObject* py_polar(PyObject*, PyObject* args) {
  Call call;
  Tensor m, out;
  Schedule schedule;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_tensor, &m, to_schedule, &schedule,
                        to_tensor, &out))
    return nullptr;
  return run_polar(call, m, schedule, false, out, [](const Team&, Index) {});
}

PyObject* py_sylvester(PyObject*, PyObject* args) {
  Call call;
  Tensor s, g, out;
  Schedule schedule;
  if (!PyArg_ParseTuple(args, "iLO&O&O&O&", &call.threads, &call.entries, to_tensor, &s, to_tensor, &g, to_schedule,
                        &schedule, to_tensor, &out))
    return nullptr;
  call.expect(out);
  const double work = (s.is_double ? 12 : 6) * elements(s) * s.rows * schedule.length;
  return call.run(work, 5 * schedule.length, [&](const Team& team, Index i) {
    s.visit([&](auto* data) {
      sylvester<Pointee<decltype(data)>>(team, s.entry(i), g.entry(i), out.entry(i), schedule);
    });
  });
}

// Backend.loss, or with `fills_m` Backend.kernel_loss. No later round follows, so the iteration may trim M.
PyObject* py_loss(PyObject*, PyObject* args) {
  Call call;
  Batch x, y;
  Tensor m;
  int fills_m;
  Schedule schedule;
  void *p_data, *out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&pO&O&O&", &call.threads, &call.entries, to_batch, &x, to_batch, &y, to_tensor, &m,
                        &fills_m, to_schedule, &schedule, to_address, &p_data, to_address, &out))
    return nullptr;
  if (fills_m && !run_cross(call, x, y, m)) return nullptr;
  const Tensor p{p_data, m.is_double, false, m.rows, m.columns};
  const Index count = p.rows * p.columns;
  return run_polar(call, m, schedule, true, p, [&](const Team& team, Index i) {
    team.barrier();
    if (team.leads())
      p.visit([&](auto* data) {
        using T = Pointee<decltype(data)>;
        const T* cross = static_cast<T*>(m.data) + i * count;
        static_cast<T*>(out)[i] = combine(x.entry(i), y.entry(i), data + i * count, cross, count);
      });
  });
}

PyObject* py_kernel_gradient(PyObject*, PyObject* args) {
  Call call;
  Batch own, other;
  int is_second;
  Tensor p;
  void *m_data, *upstream, *out_data;
  if (!PyArg_ParseTuple(args, "iLO&O&pO&O&O&O&", &call.threads, &call.entries, to_batch, &own, to_batch, &other,
                        &is_second, to_tensor, &p, to_address, &m_data, to_address, &upstream, to_address, &out_data))
    return nullptr;
  p.is_transposed = is_second;
  Tensor m = p, out = own.values;
  m.data = m_data, out.data = out_data;
  call.expect(out);
  return call.run(2 * elements(out) * (other.values.rows + kPass), 2, [&](const Team& team, Index i) {
    out.entry(i).visit([&](auto* data) {
      const double gain = static_cast<decltype(data)>(upstream)[i];
      kernel_gradient(team, own.entry(i), other.entry(i), p.entry(i), m.entry(i), gain, data);
    });
  });
}

PyObject* py_feature_gradient(PyObject*, PyObject* args) {
  Call call;
  Batch own, other;
  Tensor transport;
  float *upstream, *out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&O&O&", &call.threads, &call.entries, to_batch, &own, to_batch, &other, to_tensor,
                        &transport, to_address, &upstream, to_address, &out))
    return nullptr;
  call.expect(Tensor{out, false, false, own.values.rows, own.values.columns});
  const Index count = own.values.rows * own.values.columns;
  return call.run(4.0 * count * (transport.rows + kPass), 3, [&](const Team& team, Index i) {
    feature_gradient(team, own.entry(i), other.entry(i), transport.entry(i), upstream[i], out + i * count);
  });
}

// The wider builds that this processor can run, widest first. Only the portable build is asked.
PyObject* py_instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      return Py_BuildValue("ss", "avx512", "avx2");
    return Py_BuildValue("(s)", "avx2");
  }
#endif
  return PyTuple_New(0);
}

PyMethodDef methods[] = {
    {"matmul", py_matmul, METH_VARARGS, nullptr},
    {"prepare", py_prepare, METH_VARARGS, nullptr},
    {"cross", py_cross, METH_VARARGS, nullptr},
    {"factor", py_factor, METH_VARARGS, nullptr},
    {"cholesky", py_cholesky, METH_VARARGS, nullptr},
    {"checked_cholesky", py_checked_cholesky, METH_VARARGS, nullptr},
    {"solve", py_solve, METH_VARARGS, nullptr},
    {"polar", py_polar, METH_VARARGS, nullptr},
    {"sylvester", py_sylvester, METH_VARARGS, nullptr},
    {"loss", py_loss, METH_VARARGS, nullptr},
    {"kernel_gradient", py_kernel_gradient, METH_VARARGS, nullptr},
    {"feature_gradient", py_feature_gradient, METH_VARARGS, nullptr},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bures_ops._cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

// setup.py names this PyInit__cpu_avx512 and so on.
PyMODINIT_FUNC BURES_MODULE_INIT() { return PyModuleDef_Init(&definition); }
