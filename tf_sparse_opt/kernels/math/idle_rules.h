// One functor per closed form of idle steps: the twin of `Idle.catch_up` in rules/.
//
// A functor's fields are the factors, in the order in which Python lists them. Its call takes the
// weight and then each slot that idle steps read or change.
#pragma once

#include <cmath>

namespace tso::idle {

template <class T>
struct Shrinking {
  T kept;
  void operator()(T& w) const { w *= kept; }
};

template <class T>
struct Coasting {
  T w_from_w, m_from_w, w_from_m, m_from_m;
  void operator()(T& w, T& m) const {
    const T old_w = w;
    w = w_from_w * old_w + w_from_m * m;
    m = m_from_w * old_w + m_from_m * m;
  }
};

template <class T>
struct RmsPropBase {
  T w_kept, travel, m_kept, v_kept;

  void Coast(T& w, T& m) const {
    w = w_kept * w - travel * m;
    m *= m_kept;
  }
  void Center(T& variance, T& mean) const {
    variance = (variance + (1 - v_kept) * (mean * mean)) * v_kept;
    mean *= v_kept;
  }
};

template <class T>
struct RmsProp : RmsPropBase<T> {
  void operator()(T& w, T& v) const { w *= this->w_kept, v *= this->v_kept; }
};

template <class T>
struct RmsPropMomentum : RmsPropBase<T> {
  void operator()(T& w, T& v, T& m) const { this->Coast(w, m), v *= this->v_kept; }
};

template <class T>
struct CenteredRmsProp : RmsPropBase<T> {
  void operator()(T& w, T& v, T& mean) const { w *= this->w_kept, this->Center(v, mean); }
};

template <class T>
struct CenteredRmsPropMomentum : RmsPropBase<T> {
  void operator()(T& w, T& v, T& m, T& mean) const { this->Coast(w, m), this->Center(v, mean); }
};

template <class T>
struct AdamBase {
  T w_kept, m_kept, v_kept, epsilon, near_weight, near, far_weight, far;

  void CatchUp(T& w, T& m, T& v, T root) const {
    const T pull = near_weight / (near * root + epsilon) + far_weight / (far * root + epsilon);
    w = w_kept * w - m * pull;
    m *= m_kept;
    v *= v_kept;
  }
};

template <class T>
struct Adam : AdamBase<T> {
  void operator()(T& w, T& m, T& v) const { this->CatchUp(w, m, v, std::sqrt(v)); }
};

template <class T>
struct AmsGrad : AdamBase<T> {
  void operator()(T& w, T& m, T& v, T& peak) const { this->CatchUp(w, m, v, std::sqrt(peak)); }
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

// Calls `visit(name, functor)` for every closed form. Rules name theirs in `Idle.kernel`.
template <class T, class Visit>
void ForEachRule(const Visit& visit) {
  visit("shrinking", Shrinking<T>());
  visit("coasting", Coasting<T>());
  visit("rmsprop", RmsProp<T>());
  visit("rmsprop_momentum", RmsPropMomentum<T>());
  visit("centered_rmsprop", CenteredRmsProp<T>());
  visit("centered_rmsprop_momentum", CenteredRmsPropMomentum<T>());
  visit("adam", Adam<T>());
  visit("amsgrad", AmsGrad<T>());
  visit("average", Average<T, false>());
  visit("overwrite", Average<T, true>());
}

}  // namespace tso::idle
