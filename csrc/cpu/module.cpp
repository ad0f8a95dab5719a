// The Python entry points. They take addresses and sizes, so the build needs no torch; bures_ops/backends/cpp.py
// is their only caller. Each begins with the number of threads and of batch entries.
#include "moments.h"
#include "operators.h"
#include "sylvester.h"

namespace {

using namespace bures;

PyObject* py_matmul(PyObject*, PyObject* args) {
  Call call;
  Tensor a, b, out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_tensor, &a, to_tensor, &b, to_tensor, &out))
    return nullptr;
  call.expect(out);
  return call.run(2 * elements(out) * (a.width() + kPass), 2,
                  [&](const Team& team, Index i) { multiply_into(team, {a.entry(i)}, {b.entry(i)}, out.entry(i)); });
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

PyObject* py_cross(PyObject*, PyObject* args) {
  Call call;
  Batch x, y;
  Tensor out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_batch, &x, to_batch, &y, to_tensor, &out))
    return nullptr;
  const double work = 2 * elements(out) * x.values.columns + kPass * (elements(x.values) + elements(y.values));
  return call.run(work, 2, [&](const Team& team, Index i) {
    Scratch scratch(team);
    const Source left = unit_rows(team, scratch, x.entry(i)), right = unit_rows(team, scratch, y.entry(i));
    multiply_into(team, left, right.flipped(), out.entry(i));
  });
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
    solve(team, factor.entry(i), Source{b.entry(i)}, b.columns, out + i * factor.d * b.columns);
  });
}

PyObject* py_polar(PyObject*, PyObject* args) {
  Call call;
  Tensor m, out;
  Schedule schedule;
  if (!PyArg_ParseTuple(args, "iLO&O&O&", &call.threads, &call.entries, to_tensor, &m, to_schedule, &schedule,
                        to_tensor, &out))
    return nullptr;
  call.expect(out);
  const double work = (m.is_double ? 8 : 4) * elements(m) * std::min(m.rows, m.columns) * schedule.length;
  return call.run(work, 3 * schedule.length, [&](const Team& team, Index i) {
    m.visit([&](auto* data) { polar<Pointee<decltype(data)>>(team, m.entry(i), out.entry(i), schedule); });
  });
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
    s.visit(
        [&](auto* data) { sylvester<Pointee<decltype(data)>>(team, s.entry(i), g.entry(i), out.entry(i), schedule); });
  });
}

PyObject* py_turn(PyObject*, PyObject* args) {
  Call call;
  Tensor m, p;
  int64_t* ranks;
  Aim aim;
  double* out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&O&O&", &call.threads, &call.entries, to_tensor, &m, to_address, &ranks,
                        to_struct<Aim>, &aim, to_tensor, &p, to_address, &out))
    return nullptr;
  const Index height = std::max(m.rows, m.columns), k = std::min(m.rows, m.columns);
  m.is_transposed = p.is_transposed = m.rows < m.columns;
  return call.run(12 * elements(m) * (k + kPass) + 1e5, 20, [&](const Team& team, Index i) {
    Scratch scratch(team);
    const Cross cross{scratch.matrix<double>(height, k), height, k, std::clamp<Index>(ranks[i], 0, k)};
    pack(team, Source{m.entry(i)}, height, k, cross.m);
    const double overlap = turn(team, cross, aim, p.data ? p.entry(i) : p);
    if (team.leads()) out[i] = overlap;
  });
}

PyObject* py_meet(PyObject*, PyObject* args) {
  Call call;
  Factor a, b;
  Aim aim;
  Tensor p;
  double* out;
  if (!PyArg_ParseTuple(args, "iLO&O&O&O&O&", &call.threads, &call.entries, to_factor, &a, to_factor, &b,
                        to_struct<Aim>, &aim, to_tensor, &p, to_address, &out))
    return nullptr;
  return call.run(12.0 * a.d * a.d * (a.d + kPass) + 1e5, 20, [&](const Team& team, Index i) {
    const double overlap = meet(team, a.entry(i), b.entry(i), 1, aim, p.data ? p.entry(i) : p);
    if (team.leads()) out[i] = overlap;
  });
}

// A symmetric G in reduced form, as a Spectrum and then its scale.
// Gives Tr G^(1/2), or NaN if an eigenvalue is below that share.
PyObject* py_reduce(PyObject*, PyObject* args) {
  Call call{0, 1};
  Tensor g;
  double least, *out, trace = std::nan("");
  if (!PyArg_ParseTuple(args, "iO&dO&", &call.threads, to_tensor, &g, &least, to_address, &out)) return nullptr;
  const Index d = g.rows;
  call.expect(Tensor{out, true, false, d, d});
  const bool finished = call.finishes(4 * elements(g) * (d + kPass), d < 320 ? d : 4, [&](const Team& team, Index) {
    const MatrixInput input(g);
    const Spectrum spectrum = Spectrum::in(out, d);
    Source unit{g};
    unit.scale = reciprocal_or_zero(input.scale);
    reduce(team, unit, spectrum.t);
    team.barrier();
    if (!team.leads()) return;
    Census census(spectrum.t);
    const int deepest = rung_of_share(least), depth = census.depth(0, deepest);
    spectrum.top = census.top, spectrum.depth = depth, out[Spectrum::doubles(d)] = input.scale;
    if (depth <= deepest && census.top > 0 && census.top <= 3 * d)
      trace = trace_of_root(spectrum.t, census.top, rule_down_to(depth, kDouble)) * std::sqrt(input.scale);
  });
  return finished ? PyFloat_FromDouble(trace) : nullptr;
}

// How many rows of d numbers hold what py_reduce writes.
PyObject* py_reduced_rows(PyObject*, PyObject* size) {
  const Index d = PyLong_AsLongLong(size);
  return PyErr_Occurred() ? nullptr : PyLong_FromLongLong(ceil_div(Spectrum::doubles(d) + 1, std::max<Index>(d, 1)));
}

// Rows times G^(-1/2), for a G that py_reduce has taken. Without rows, G^(-1/2) itself.
PyObject* py_inverse_root(PyObject*, PyObject* args) {
  Call call{0, 1};
  double* reduced;
  int is_double;
  Tensor rows, out;
  if (!PyArg_ParseTuple(args, "iO&pO&O&", &call.threads, to_address, &reduced, &is_double, to_tensor, &rows, to_tensor,
                        &out))
    return nullptr;
  call.expect(out);
  const Index d = out.columns;
  const Spectrum g = Spectrum::in(reduced, d);
  const Terms terms{g.t, g.top, rule_down_to(g.depth, is_double ? kDouble : kSingle), true};
  const double gain = 1 / std::sqrt(reduced[Spectrum::doubles(d)]);
  return call.run(6 * elements(out) * (d + kPass) + 1e5, d < 160 ? d : 4, [&](const Team& team, Index) {
    Scratch scratch(team);
    const Matrix<double> f = scratch.matrix<double>(out.rows, d);
    if (rows.rows) return rows_times_power(team, terms, Source{rows}, rows.rows, f), unpack(team, f, out, gain);
    original_power(team, g.t, g.top, terms.rule, true, f);
    write_with_twins(team, source_of(f), out,
                     [=](Index, Index, Wide entry, Wide twin) { return (entry + twin) * (gain / 2); });
  });
}

PyObject* py_accumulate(PyObject*, PyObject* args) {
  Call call{0, 1};
  Tensor rows;
  Tally tally;
  if (!PyArg_ParseTuple(args, "iO&O&O&O&O&", &call.threads, to_tensor, &rows, to_address, &tally.count, to_address,
                        &tally.origin, to_address, &tally.offset, to_address, &tally.scatter))
    return nullptr;
  bool is_finite = false;
  const double work = 2 * (rows.rows + kPass) * rows.columns * (rows.columns + kPass);
  // Once begun, the update must end. Python handles a signal after it.
  call.listens = false;
  const bool finished = call.finishes(work, 2, [&](const Team& team, Index) {
    if (accumulate(team, rows, tally) && team.leads()) is_finite = true;
  });
  return finished ? PyBool_FromLong(is_finite) : nullptr;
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
  Tensor out = own.values;
  out.data = out_data;
  call.expect(out);
  return call.run(2 * elements(out) * (other.values.rows + kPass), 2, [&](const Team& team, Index i) {
    out.entry(i).visit([&](auto* data) {
      using T = Pointee<decltype(data)>;
      Scratch scratch(team);
      double* overlaps = scratch.array<double>(out.rows);
      if (own.eps != 0)
        row_overlaps(team, p.entry(i), static_cast<T*>(m_data) + i * p.rows * p.columns, p.columns, overlaps);
      const PullBack pull_back(own.entry(i), other.entry(i), static_cast<T*>(upstream)[i]);
      kernel_gradient(team, pull_back, own.entry(i), other.entry(i), p.entry(i), overlaps, data);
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
    const PullBack pull_back(own.entry(i), other.entry(i), upstream[i]);
    feature_gradient(team, pull_back, own.entry(i), transport.entry(i), out + i * count);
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

PyObject* py_is_threaded(PyObject*, PyObject*) {
#if defined(_OPENMP)
  return PyBool_FromLong(1);
#else
  return PyBool_FromLong(0);
#endif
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
    {"turn", py_turn, METH_VARARGS, nullptr},
    {"meet", py_meet, METH_VARARGS, nullptr},
    {"reduce", py_reduce, METH_VARARGS, nullptr},
    {"reduced_rows", py_reduced_rows, METH_O, nullptr},
    {"inverse_root", py_inverse_root, METH_VARARGS, nullptr},
    {"accumulate", py_accumulate, METH_VARARGS, nullptr},
    {"rows", py_direct<DirectRows>, METH_VARARGS, nullptr},
    {"covariances", py_direct<DirectCovariances>, METH_VARARGS, nullptr},
    {"maps", py_maps, METH_VARARGS, nullptr},
    {"roots", py_direct<DirectRoots>, METH_VARARGS, nullptr},
    {"tiny_rows", py_tiny<Tiny::kRows>, METH_VARARGS, nullptr},
    {"tiny_covariances", py_tiny<Tiny::kCovariances>, METH_VARARGS, nullptr},
    {"tiny_roots", py_tiny<Tiny::kRoots>, METH_VARARGS, nullptr},
    {"kernel_gradient", py_kernel_gradient, METH_VARARGS, nullptr},
    {"feature_gradient", py_feature_gradient, METH_VARARGS, nullptr},
    {"is_threaded", py_is_threaded, METH_NOARGS, nullptr},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "bures_ops._cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

// setup.py names this PyInit__cpu_avx512 and so on.
PyMODINIT_FUNC BURES_MODULE_INIT() { return PyModuleDef_Init(&definition); }
