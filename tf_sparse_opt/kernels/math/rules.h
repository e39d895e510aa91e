// One functor per rule: the twin of `Rule.update` in rules/, for one element.
//
// A functor's fields are the rule's coefficients, in the order in which Python lists them. Its
// call takes the weight, the gradient and then each per-element slot. A rule with a per-row slot
// also has `BeginRow`, which sees the row's mean square gradient and may change the fields.
#pragma once

#include <cmath>

namespace tso {

template <class T>
struct Sgd {
  T rate;
  void operator()(T& w, T g) const { w -= rate * g; }
};

template <class T, bool kNesterov>
struct Momentum {
  T rate, momentum;
  void operator()(T& w, T g, T& m) const {
    m = momentum * m - rate * g;
    w += kNesterov ? momentum * m - rate * g : m;
  }
};

template <class T>
struct Adagrad {
  T rate, inner_epsilon, outer_epsilon;
  void operator()(T& w, T g, T& h) const {
    h += g * g;
    w -= rate * g / (std::sqrt(h + inner_epsilon) + outer_epsilon);
  }
};

template <class T>
struct RowwiseAdagrad {
  T rate, epsilon;
  void BeginRow(T mean_square, T& h) {
    h += mean_square;
    const T root = std::sqrt(h) + epsilon;
    rate = root == 0 ? T(0) : rate / root;
  }
  void operator()(T& w, T g) const { w -= rate * g; }
};

template <class T>
struct RmsPropBase {
  T rate, rho, one_minus_rho, momentum, inner_epsilon, outer_epsilon;

  T Move(T g, T v) const { return rate * g / (std::sqrt(v + inner_epsilon) + outer_epsilon); }
  T Plain(T g, T& v) const {
    v = rho * v + one_minus_rho * (g * g);
    return Move(g, v);
  }
  T Centered(T g, T& variance, T& mean) const {
    const T deviation = g - mean;
    variance = rho * (variance + one_minus_rho * (deviation * deviation));
    mean += one_minus_rho * deviation;
    return Move(g, variance);
  }
  T Coast(T move, T& m) const { return m = momentum * m + move; }
};

template <class T>
struct RmsProp : RmsPropBase<T> {
  void operator()(T& w, T g, T& v) const { w -= this->Plain(g, v); }
};

template <class T>
struct RmsPropMomentum : RmsPropBase<T> {
  void operator()(T& w, T g, T& v, T& m) const { w -= this->Coast(this->Plain(g, v), m); }
};

template <class T>
struct CenteredRmsProp : RmsPropBase<T> {
  void operator()(T& w, T g, T& v, T& mean) const { w -= this->Centered(g, v, mean); }
};

template <class T>
struct CenteredRmsPropMomentum : RmsPropBase<T> {
  void operator()(T& w, T g, T& v, T& m, T& mean) const {
    w -= this->Coast(this->Centered(g, v, mean), m);
  }
};

template <class T>
struct AdamBase {
  T rate, one_minus_beta_1, one_minus_beta_2, epsilon;

  void Average(T g, T& m, T& v) const {
    m += one_minus_beta_1 * (g - m);
    v += one_minus_beta_2 * (g * g - v);
  }
  T Move(T m, T v) const { return rate * m / (std::sqrt(v) + epsilon); }
};

template <class T>
struct Adam : AdamBase<T> {
  void operator()(T& w, T g, T& m, T& v) const {
    this->Average(g, m, v);
    w -= this->Move(m, v);
  }
};

template <class T>
struct AmsGrad : AdamBase<T> {
  void operator()(T& w, T g, T& m, T& v, T& peak) const {
    this->Average(g, m, v);
    peak = v < peak ? peak : v;
    w -= this->Move(m, peak);
  }
};

// The slot `v` holds the square of Adamax's infinity norm.
template <class T>
struct Adamax : AdamBase<T> {
  void operator()(T& w, T g, T& m, T& v) const {
    m += this->one_minus_beta_1 * (g - m);
    v -= this->one_minus_beta_2 * v;
    v = g * g < v ? v : g * g;
    w -= this->Move(m, v);
  }
};

template <class T>
struct Nadam : AdamBase<T> {
  T m_share, g_share;
  void operator()(T& w, T g, T& m, T& v) const {
    this->Average(g, m, v);
    w -= this->Move(m_share * m + g_share * g, v);
  }
};

template <class T>
struct RowwiseAdam {
  T rate, one_minus_beta_1, one_minus_beta_2, epsilon;
  void BeginRow(T mean_square, T& v) {
    v += one_minus_beta_2 * (mean_square - v);
    rate /= std::sqrt(v) + epsilon;
  }
  void operator()(T& w, T g, T& m) const {
    m += one_minus_beta_1 * (g - m);
    w -= rate * m;
  }
};

template <class T>
struct Adadelta {
  T rate, rho, one_minus_rho, epsilon;
  void operator()(T& w, T g, T& gradients, T& moves) const {
    gradients = rho * gradients + one_minus_rho * (g * g);
    const T move = std::sqrt(moves + epsilon) * g / std::sqrt(gradients + epsilon);
    moves = rho * moves + one_minus_rho * (move * move);
    w -= rate * move;
  }
};

template <class T>
struct Lion {
  T rate, beta_1, one_minus_beta_1, beta_2, one_minus_beta_2;
  void operator()(T& w, T g, T& m) const {
    const T mix = beta_1 * m + one_minus_beta_1 * g;
    w -= rate * (mix > 0 ? 1 : mix < 0 ? -1 : mix);  // A NaN passes through.
    m = beta_2 * m + one_minus_beta_2 * g;
  }
};

template <class T, bool kSquareRoot>
struct Ftrl {
  T inverse_rate, power, l1, ridge, shrinkage;

  T Root(T n) const { return kSquareRoot ? std::sqrt(n) : std::pow(n, power); }
  void operator()(T& w, T g, T& n, T& z) const {
    const T old_root = Root(n);
    n += g * g;
    const T root = Root(n);
    z += g + shrinkage * w - (root - old_root) * inverse_rate * w;
    const T excess = (z < -l1 ? -l1 : z > l1 ? l1 : z) - z;
    const T curvature = root * inverse_rate + ridge;
    w = curvature == 0 ? 0 : excess / curvature;
  }
};

// The layer's norm is averaged in Python, and arrives in `gradient_rate`.
template <class T>
struct NovoGrad {
  T gradient_rate, decay_rate, beta_1;
  void operator()(T& w, T g, T& m) const {
    m = beta_1 * m - (gradient_rate * g + decay_rate * w);
    w += m;
  }
};

// Calls `visit(name, functor)` for every rule. The names are those of `Rule.kernel`.
template <class T, class Visit>
void ForEachRule(const Visit& visit) {
  visit("sgd", Sgd<T>());
  visit("momentum", Momentum<T, false>());
  visit("nesterov", Momentum<T, true>());
  visit("adagrad", Adagrad<T>());
  visit("rowwise_adagrad", RowwiseAdagrad<T>());
  visit("rmsprop", RmsProp<T>());
  visit("rmsprop_momentum", RmsPropMomentum<T>());
  visit("centered_rmsprop", CenteredRmsProp<T>());
  visit("centered_rmsprop_momentum", CenteredRmsPropMomentum<T>());
  visit("adam", Adam<T>());
  visit("amsgrad", AmsGrad<T>());
  visit("adamax", Adamax<T>());
  visit("nadam", Nadam<T>());
  visit("adadelta", Adadelta<T>());
  visit("lion", Lion<T>());
  visit("rowwise_adam", RowwiseAdam<T>());
  visit("ftrl", Ftrl<T, true>());
  visit("ftrl_power", Ftrl<T, false>());
  visit("novograd", NovoGrad<T>());
}

}  // namespace tso
