#include "tf_sparse_opt/kernels/cpu/backlog.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "tf_sparse_opt/kernels/math/histories.h"

namespace tso {
namespace {

constexpr int kFactors = IdleRows<double>::kFactors;
template <class History>
constexpr size_t kFields = sizeof(History) / sizeof(double);

template <class History, class T, size_t... kField>
void AdvanceAll(const Backlog<T>& backlog, int64_t count, std::index_sequence<kField...>) {
  constexpr int kBlock = 64;
  const auto rule = FromCoefficients<typename History::Rule>(backlog.coefficients);
  const Transform<double> transform = backlog.transform;
  const int64_t stride = backlog.stamps.histories;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int size = std::min<int64_t>(kBlock, count - begin);
    double fields[sizeof...(kField)][kBlock];
    T factors[kFactors][kBlock];
    (std::copy_n(backlog.histories + kField * stride + begin, size, fields[kField]), ...);
    for (int i = 0; i < size; ++i) {
      History history{fields[kField][i]...};
      history.Advance(rule, transform);
      const auto after = BitCast<std::array<double, sizeof...(kField)>>(history);
      ((fields[kField][i] = after[kField]), ...);
      const auto own = BitCast<std::array<double, kFactors>>(
          idle::FactorsOf(history, std::numeric_limits<T>::epsilon()));
#pragma GCC unroll 12
      for (int k = 0; k < kFactors; ++k) factors[k][i] = own[k];
    }
    (std::copy_n(fields[kField], size, backlog.histories + kField * stride + begin), ...);
    for (int i = 0; i < size; ++i) {
      for (int k = 0; k < kFactors; ++k)
        backlog.factors[(begin + i) * kFactors + k] = factors[k][i];
    }
  }
}

template <class History, class T>
void Restart(const Backlog<T>& backlog, int64_t history) {
  const auto start = BitCast<std::array<double, kFields<History>>>(History());
  for (size_t field = 0; field < start.size(); ++field) {
    backlog.histories[field * backlog.stamps.histories + history] = start[field];
  }
  const auto own = BitCast<std::array<double, kFactors>>(idle::FactorsOf(History(), 0));
  std::copy(own.begin(), own.end(), backlog.factors + history * kFactors);
}

// Two flags for each idle history: whether the sweep of this sweep epoch must catch up its moving
// rows, and whether it must catch up its rows at rest.
template <class T>
std::vector<uint8_t> DueStamps(const Backlog<T>& backlog, int64_t epoch) {
  const Stamps& stamps = backlog.stamps;
  std::vector<uint8_t> due(2 * stamps.histories);
  const auto set = [&](int64_t history, bool moving, bool at_rest) {
    due[2 * history] = moving, due[2 * history + 1] = at_rest;
  };
  const auto set_lasting = [&](int64_t history) {
    const auto f = FromCoefficients<idle::Factors<T>>(backlog.epoch_factors + history * kFactors);
    set(history, !backlog.form.is_exact || (f.m_kept == 0 && f.m_from_w == 0), false);
  };
  set_lasting(0);
  for (int64_t i = 0; i < std::min(epoch, stamps.Epochs()); ++i) set_lasting(stamps.OfEpoch(i));
  for (int64_t i = 0, at = stamps.OfStep((epoch - 1) * stamps.epoch); i < stamps.epoch; ++i) {
    set(at, true, true);
    at = at == stamps.Recent() ? 1 : at + 1;
  }
  set(stamps.OfEpoch(epoch), false, false);
  set(stamps.OfEpoch(epoch + 1), true, true);
  return due;
}

}  // namespace

template <class T>
CompiledHistory<T> FindHistory(const std::string& name) {
  CompiledHistory<T> found;
  idle::ForEachHistory([&](const char* candidate, auto history) {
    if (name != candidate) return;
    using History = decltype(history);
    const auto advance = [](const Backlog<T>& backlog, int64_t count) {
      using Fields = std::make_index_sequence<kFields<History>>;
      Vectorised([&] { AdvanceAll<History>(backlog, count, Fields()); });
    };
    found = {kFields<History>, History::kExact, advance, Restart<History, T>};
  });
  return found;
}

template <class T>
Work Backlog<T>::Sweep() const {
  constexpr int64_t kScanned = 4096;
  const int64_t epoch = header[kSteps] / stamps.epoch;
  if (epoch == 0) return {0, 0, nullptr};
  const int64_t share = (row_count + stamps.epoch - 1) / stamps.epoch;
  const int64_t first = std::min(header[kSteps] % stamps.epoch * share, row_count - share);
  IdleRows<T> from_epoch = rows;
  from_epoch.factors = epoch_factors;
  from_epoch.rounding_key = sweep_key;
  const auto run = [=, due = DueStamps(*this, epoch), stamp = stamps.OfEpoch(epoch)](int64_t task,
                                                                                     void*) {
    const float* const all = from_epoch.stamps;
    const int64_t begin = first + task * kScanned, end = std::min(begin + kScanned, first + share);
    int64_t ids[kScanned], count = 0;
    for (int64_t id = begin, size = due.size(); id < end; ++id) {
      ids[count] = id;
      count += due[idle::HistoryOf(2 * all[id], size)];
    }
    Settle(from_epoch, ids, count, stamp);
  };
  return {(share + kScanned - 1) / kScanned, share * 8, run};
}

template <class T>
Work Backlog<T>::Advance() const {
  const int64_t epochs = std::min(header[kSteps] / stamps.epoch + 1, stamps.Epochs());
  const int64_t in_use = 1 + stamps.Recent() + epochs;
  return {1, in_use * 32, [this, in_use](int64_t, void*) { form.advance(*this, in_use); }};
}

template <class T>
void Backlog<T>::Count(int64_t calls) const {
  const int64_t steps = ++header[kSteps];
  header[kLastStep] = calls;
  form.restart(*this, stamps.OfStep(steps));
  form.restart(*this, stamps.OfStep(steps + 1));
  if (steps % stamps.epoch != 0) return;
  form.restart(*this, stamps.OfEpoch(steps / stamps.epoch));
  std::copy_n(factors, stamps.histories * kFactors, epoch_factors);
}

template CompiledHistory<float> FindHistory(const std::string&);
template CompiledHistory<double> FindHistory(const std::string&);
template struct Backlog<float>;
template struct Backlog<double>;

}  // namespace tso
