// The entry points that run a whole operator, forward or backward. bures_ops/backends/cpp_plans.py calls them.
// Each returns 0 unless it refused a problem. Forward leaves NaN at the start of such a result.
#pragma once
#include "call.h"
#include "direct_covariances.h"
#include "direct_roots.h"
#include "direct_rows.h"
#include "tiny.h"

namespace bures {

struct Request {
  Job job;
  int threads;
  Operands operands;

  bool is_backward() const { return operands.gradients[0].data || operands.gradients[1].data; }

  bool parse(PyObject* args, bool gives_matrices) {
    unsigned long long addresses[6];
    if (!PyArg_ParseTuple(args, "O&iKKKKKK", to_struct<Job>, &job, &threads, addresses, addresses + 1, addresses + 2,
                          addresses + 3, addresses + 4, addresses + 5))
      return false;
    auto tensor = [&](int index, Index rows, Index columns) {
      return Tensor{reinterpret_cast<void*>(addresses[index]), job.is_double != 0, false, rows, columns};
    };
    const Index side = gives_matrices ? job.d : 1;
    operands = {{tensor(0, job.n, job.d), tensor(1, job.m, job.d)},
                {tensor(2, job.n, job.d), tensor(3, job.m, job.d)},
                tensor(4, side, side),
                reinterpret_cast<double*>(addresses[5])};
    const Call call{threads, job.entries};
    if (operands.state) call.expect(Tensor{operands.state, true, false, 1, job.state_size});
    if (!is_backward()) call.expect(operands.result);
    for (const Tensor& gradient : operands.gradients)
      if (gradient.data && !job.broadcasts) call.expect(gradient);
    return true;
  }
};

template <class Kernel>
PyObject* py_direct(PyObject*, PyObject* args) {
  Request request;
  if (!request.parse(args, Kernel::kInputs == 1)) return nullptr;
  const Job& job = request.job;
  const bool is_backward = request.is_backward();
  if (request.operands.state ? job.state_size <= Kernel::state_size(job) : is_backward)
    return PyErr_Format(PyExc_ValueError, "a state of %lld numbers is too small",
                        static_cast<long long>(job.state_size));
  std::atomic<Index> refused{0};
  const bool finished = Call{request.threads, job.entries}.finishes(
      Kernel::work(job), Kernel::phases(job), [&](const Team& team, Index i) {
        const Operands operands = request.operands.entry(i, job.state_size);
        const bool is_taken = is_backward ? operands.state[0] == 0 : Kernel(team, job, operands).forward();
        if (is_backward && is_taken) Kernel(team, job, operands).backward();
        if (!team.leads()) return;
        if (!is_backward && operands.state) operands.state[0] = !is_taken;
        if (!is_backward && !is_taken) set_first(operands.result, std::nan(""));
        if (!is_taken) refused++;
      });
  return finished ? PyLong_FromLongLong(refused) : nullptr;
}

// The first side's transport maps, times minus the upstream. A refused problem's is NaN.
inline PyObject* py_maps(PyObject*, PyObject* args) {
  Request request;
  if (!request.parse(args, false)) return nullptr;
  const Job& job = request.job;
  std::atomic<Index> refused{0};
  const bool finished = Call{request.threads, job.entries}.finishes(
      2 * DirectCovariances::work(job), DirectCovariances::phases(job), [&](const Team& team, Index i) {
        Scratch scratch(team);
        Operands operands = request.operands.entry(i, 0);
        operands.state = scratch.array<double>(1 + DirectCovariances::state_size(job));
        DirectCovariances kernel(team, job, operands);
        if (kernel.forward()) return team.barrier(), kernel.backward();
        fill(team, operands.gradients[0], std::nan(""));
        refused += team.leads();
      });
  return finished ? PyLong_FromLongLong(refused) : nullptr;
}

// Walks through broadcast pairs, and knows each side's matrix.
class Odometer {
 public:
  Odometer(const Job& job, Index pair) : job_(job) {
    for (int dim = 0; dim < job.broadcasts; pair /= job.sizes[dim++]) move(dim, pair % job.sizes[dim]);
  }

  BURES_INLINE void next(int count, Group (&sides)[2]) {
    for (int lane = 0; lane < kWide; lane++) {
      for (int side = 0; side < 2; side++) entries_[side][lane] = lane < count ? at_[side] : entries_[side][0];
      move(0, 1);
      for (int dim = 0; digits_[dim] == job_.sizes[dim] && dim + 1 < job_.broadcasts; dim++)
        move(dim, -digits_[dim]), move(dim + 1, 1);
    }
    sides[0].scattered = entries_[0], sides[1].scattered = entries_[1];
  }

 private:
  BURES_INLINE void move(int dim, Index steps) {
    digits_[dim] += steps, at_[0] += steps * job_.strides[0][dim], at_[1] += steps * job_.strides[1][dim];
  }

  const Job& job_;
  Index digits_[Job::kDimensions] = {}, at_[2] = {}, entries_[2][kWide];
};

enum class Tiny { kRows, kCovariances, kRoots };

// Returns the number of groups with a refused lane.
template <Tiny Kind, bool Backward, class Size>
Index run_tiny(const Team& team, const Job& job, const Operands& operands, Range range, Size d) {
  Scratch scratch(team);
  Wide* memory = Kind == Tiny::kRows ? scratch.array<Wide>((job.n + job.m) * (d + 1)) : nullptr;
  Odometer odometer(job, range.begin);
  Index refused = 0;
  for (Index first = range.begin; first < range.end; first += kWide) {
    if (first % 4096 == 4096 - kWide && team.interrupted()) break;
    const Group group{first, int(std::min(kWide, range.end - first))};
    if constexpr (Kind == Tiny::kRoots) {
      refused += any(~tiny_root<Backward>(job, operands, group, d));
    } else if constexpr (Kind == Tiny::kRows) {
      refused += any(~tiny_rows<Backward>(job, operands, group, d, memory));
    } else {
      Group sides[2] = {group, group};
      if (job.broadcasts) odometer.next(group.count, sides);
      refused += any(~tiny_covariances<Backward>(job, operands, group, sides[0], sides[1], d));
    }
  }
  return refused;
}

// Backward marks refused problems too, by NaN gradients.
template <Tiny Kind>
PyObject* py_tiny(PyObject*, PyObject* args) {
  Request request;
  if (!request.parse(args, Kind == Tiny::kRoots)) return nullptr;
  const Job& job = request.job;
  if (job.d < 1 || job.d > kLargestInLanes || job.broadcasts > Job::kDimensions)
    return PyErr_Format(PyExc_ValueError, "these problems do not fit the lanes");
  const double work = job.entries * 40.0 * job.d * job.d * (job.d + job.n + job.m);
  const Index parts = std::clamp<Index>(work / kWorkPerThread, 1, request.threads), size = job.d * job.d;
  // Each part adds up the gradients of broadcast pairs in a float64 copy of its own.
  std::unique_ptr<double[]> sums[2];
  for (int side = 0; side < 2; side++)
    if (job.broadcasts && request.operands.gradients[side].data) {
      sums[side].reset(new (std::nothrow) double[parts * job.counts[side] * size]());
      if (!sums[side]) return PyErr_NoMemory();
    }
  std::atomic<Index> refused{0};
  const bool finished = Call{request.threads, parts}.finishes(work / parts, 1e30, [&](const Team& team, Index part) {
    Operands operands = request.operands;
    for (int side = 0; side < 2; side++)
      if (sums[side])
        operands.gradients[side] = {&sums[side][part * job.counts[side] * size], true, false, job.d, job.d};
    const Range range = part_of(job.entries, part, parts, kWide);
    with_size(job.d, [&](auto d) {
      refused += request.is_backward() ? run_tiny<Kind, true>(team, job, operands, range, d)
                                       : run_tiny<Kind, false>(team, job, operands, range, d);
    });
  });
  for (int side = 0; side < 2; side++)
    if (const Index count = job.counts[side] * size; sums[side])
      request.operands.gradients[side].visit([&](auto* out) {
        for (Index e = 0; e < count; e++) {
          for (Index part = 1; part < parts; part++) sums[side][e] += sums[side][part * count + e];
          out[e] = sums[side][e];
        }
      });
  return finished ? PyLong_FromLongLong(refused) : nullptr;
}

}  // namespace bures
