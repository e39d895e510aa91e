// What idle steps do to a weight and its slots: the twin of `Factors` in rules/idle.py.
//
// A functor's fields are the factors, in the order in which Python lists them. Its call takes the
// weight and then the slot of each role that is present.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace tso::idle {

template <class T>
struct Factors {
  T w_kept, near_weight, near, far_weight, far, epsilon, m_kept, m_from_w, v_kept, u_kept,
      u_from_mean, threshold;

  bool ChangeNothing() const {
    return w_kept == 1 && near_weight == 0 && far_weight == 0 && m_kept == 1 && m_from_w == 0 &&
           v_kept == 1 && u_kept == 1 && u_from_mean == 0;
  }

  bool Pulls() const { return (near_weight != 0) | (far_weight != 0); }

  void Move(T& w) const { w *= w_kept; }
  void Move(T& w, T& m) const { Pull(w, m, m * near_weight); }
  void Move(T& w, T& m, T& v) const {
    Pull(w, m, (m - std::max(std::min(m, threshold), -threshold)) * Damped(v));
    v *= v_kept;
  }
  // For a rule with one v for the whole row: folds v into the factors and decays it. The row's
  // elements are then moved as if there were no v.
  void BeginRow(T& v) {
    near_weight = Damped(v);
    v *= v_kept;
  }
  T Damped(T v) const {
    const T root = std::sqrt(v);
    return near_weight / (near * root + epsilon) + far_weight / (far * root + epsilon);
  }
  void Pull(T& w, T& m, T pull) const {
    const T old_w = w;
    w = w_kept * old_w - pull;
    m = m_kept * m + m_from_w * old_w;
  }

  void Fade() const {}
  void Fade(T& u) const { u *= u_kept; }
  void Fade(T& u, T& mean) const {
    u = u_kept * (u + u_from_mean * (mean * mean));
    mean *= u_kept;
  }
};

// The number of the idle history that a row's stamp names. A stamp out of range gives 0, so that
// even a damaged one cannot cause a read out of bounds.
inline int64_t HistoryOf(float stamp, int64_t histories) {
  return stamp > 0 && stamp < histories ? static_cast<int64_t>(stamp) : 0;
}

// The fraction that is added to the stamp of a row at rest: one whose m is zero, or that has no m.
constexpr float kAtRest = 0.5f;

inline bool IsAtRest(float stamp) { return stamp != std::floor(stamp); }

template <class... T>
struct Slots {};

// `Moving` lists a T for each of m and v that is present, and `Fading` for each of u and mean.
template <class T, class Moving, class Fading>
struct Pending;
template <class T, class... Moving, class... Fading>
struct Pending<T, Slots<Moving...>, Slots<Fading...>> : Factors<T> {
  void operator()(T& w, Moving&... moving, Fading&... fading) const {
    this->Move(w, moving...);
    this->Fade(fading...);
  }
};

// The moving average of a weight that stands still: the twin of engine/features/averaging.py.
template <class T, bool kOverwrite>
struct Average {
  T kept;
  void operator()(T& w, T& average) const {
    average = kept * average + (1 - kept) * w;
    if (kOverwrite) w = average;
  }
};

// Calls `visit(name, functor)` for every closed form. Those of idle steps are named by the roles
// that are present, with "n" for the mean. The row's v, "r", is no part of a name.
template <class T, class Visit>
void ForEachRule(const Visit& visit) {
  using None = Slots<>;
  using One = Slots<T>;
  using Two = Slots<T, T>;
  visit("", Pending<T, None, None>());
  visit("u", Pending<T, None, One>());
  visit("un", Pending<T, None, Two>());
  visit("m", Pending<T, One, None>());
  visit("mu", Pending<T, One, One>());
  visit("mun", Pending<T, One, Two>());
  visit("mv", Pending<T, Two, None>());
  visit("mvu", Pending<T, Two, One>());
  visit("mvun", Pending<T, Two, Two>());
  visit("average", Average<T, false>());
  visit("overwrite", Average<T, true>());
}

}  // namespace tso::idle
