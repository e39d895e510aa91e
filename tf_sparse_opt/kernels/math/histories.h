// One functor per history: the twin of `Idle.advance` and `Idle.factors` in rules/.
//
// A functor's fields are the history, in the order in which Python lists it, and start as the
// history of no steps. `Advance` takes the rule's functor for its coefficients.
#pragma once

#include <cmath>

#include "tf_sparse_opt/kernels/math/idle_rules.h"
#include "tf_sparse_opt/kernels/math/rules.h"
#include "tf_sparse_opt/kernels/math/transform.h"

namespace tso::idle {

constexpr Factors<double> kNothing{1, 0, 0, 0, 0, 1, 1, 0, 1, 1, 0, 0};

struct Shrinking {
  using Rule = Sgd<double>;
  static constexpr bool kExact = true;
  double kept = 1;

  void Advance(const Rule& c, const Transform<double>& t) {
    kept = t.Weight(kept) - c.rate * t.l2 * kept;
  }
  void Fill(Factors<double>& f) const { f.w_kept = kept; }
};

template <class Functor>
struct Coasting {
  using Rule = Functor;
  static constexpr bool kExact = true;
  double w_from_w = 1, m_from_w = 0, w_from_m = 0, m_from_m = 1;

  void Advance(const Rule& rule, const Transform<double>& t) {
    const auto step = [&](double& w, double& m) {
      const double g = t.l2 * w;
      rule(w = t.Weight(w), g, m);
    };
    step(w_from_w, m_from_w);
    step(w_from_m, m_from_m);
  }
  void Fill(Factors<double>& f) const {
    f.w_kept = w_from_w, f.near_weight = -w_from_m, f.m_kept = m_from_m, f.m_from_w = m_from_w;
  }
};

struct RmsPropHistory {
  using Rule = RmsPropBase<double>;
  static constexpr bool kExact = true;
  double w_kept = 1, travel = 0, m_kept = 1, u_kept = 1;

  void Advance(const Rule& c, const Transform<double>& t) {
    m_kept *= c.momentum;
    w_kept = t.Weight(w_kept), travel = t.Weight(travel) + m_kept, u_kept *= c.rho;
  }
  void Fill(Factors<double>& f) const {
    f.w_kept = w_kept, f.near_weight = travel, f.m_kept = m_kept;
    f.u_kept = u_kept, f.u_from_mean = 1 - u_kept;
  }
};

struct AdadeltaHistory {
  using Rule = Adadelta<double>;
  static constexpr bool kExact = true;
  double w_kept = 1, u_kept = 1;

  void Advance(const Rule& c, const Transform<double>& t) {
    w_kept = t.Weight(w_kept), u_kept *= c.rho;
  }
  void Fill(Factors<double>& f) const { f.w_kept = w_kept, f.u_kept = u_kept; }
};

struct FtrlHistory {
  using Rule = Ftrl<double, true>;
  static constexpr bool kExact = true;
  double kept = 1, inverse_rate = 0, ridge = 1, l1 = 0;

  void Advance(const Rule& c, const Transform<double>&) {
    kept = 0, inverse_rate = c.inverse_rate, ridge = c.ridge, l1 = c.l1;
  }
  void Fill(Factors<double>& f) const {
    f.w_kept = kept, f.near_weight = 1 - kept, f.near = f.far = inverse_rate;
    f.epsilon = ridge, f.threshold = l1;
  }
};

template <bool kAmsGrad>
struct AdamHistory {
  using Rule = AdamBase<double>;
  static constexpr bool kExact = kAmsGrad;
  static constexpr double kHorizon = 1024;
  double w_kept = 1, m_kept = 1, v_kept = 1, epsilon = 1, age = 0;
  double total = 0, first = 0, second = 0, third = 0;

  void Advance(const Rule& c, const Transform<double>& t) {
    w_kept = t.Weight(w_kept), epsilon = c.epsilon, age += 1;
    m_kept *= 1 - c.one_minus_beta_1, v_kept *= 1 - c.one_minus_beta_2;
    const double s = kAmsGrad ? 1 : std::sqrt(v_kept), x = 1 - s;
    double term = s == 0 ? 0 : c.rate * m_kept / s;
    const auto add = [&](double& moment) {
      moment = kExact || age < kHorizon ? t.Weight(moment) + term : 0;
      term *= x;
    };
    add(total), add(first), add(second), add(third);
  }
  void Fill(Factors<double>& f) const {
    const auto normalised = [&](double moment) { return total == 0 ? 0 : moment / total; };
    const double mean = normalised(first);
    double variance = normalised(second) - mean * mean;
    const double skew = normalised(third) - mean * (3 * variance + mean * mean);
    variance += 1e-12;
    const double middle = skew / (2 * variance), reach = std::sqrt(middle * middle + variance);
    const double share = total * (0.5 + middle / (2 * reach));
    f.near = 1 - mean - middle + reach, f.far = 1 - mean - middle - reach;
    f.near_weight = share * f.near, f.far_weight = (total - share) * f.far;
    f.w_kept = w_kept, f.epsilon = epsilon, f.m_kept = m_kept;
    (kAmsGrad ? f.u_kept : f.v_kept) = v_kept;
  }
};

// The twin of `Idle.rounded_factors`. `precision` is the gap above 1 in the rows' arithmetic.
template <class History>
Factors<double> FactorsOf(const History& history, double precision) {
  Factors<double> f = kNothing;
  history.Fill(f);
  if (16 * f.m_kept * f.m_kept < precision * precision * f.v_kept) f.m_kept = 0;
  return f;
}

// Calls `visit(name, functor)` for every history. The names are those of `Idle.kernel`.
template <class Visit>
void ForEachHistory(const Visit& visit) {
  visit("shrinking", Shrinking());
  visit("momentum", Coasting<Momentum<double, false>>());
  visit("nesterov", Coasting<Momentum<double, true>>());
  visit("novograd", Coasting<NovoGrad<double>>());
  visit("rmsprop", RmsPropHistory());
  visit("adadelta", AdadeltaHistory());
  visit("ftrl", FtrlHistory());
  visit("adam", AdamHistory<false>());
  visit("amsgrad", AdamHistory<true>());
}

}  // namespace tso::idle
