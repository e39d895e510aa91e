// What the options do to a gradient and a weight before the rule sees them.
#pragma once

#include <cmath>

namespace tso {

// The twin of `Transform` in core/transform.py, field for field.
template <class T>
struct Transform {
  T scale, limit, shrink, l2, decay;

  bool KeepsGradient() const { return scale == 1 && limit == INFINITY && shrink == 1 && l2 == 0; }
  bool IsScaleOnly() const { return limit == INFINITY && l2 == 0 && decay == 0; }
  T Gradient(T g, T w) const {
    g *= scale;
    g = g < -limit ? -limit : g;  // Written so that NaN passes through.
    g = g > limit ? limit : g;
    return g * shrink + l2 * w;
  }
  T Weight(T w) const { return w - decay * w; }
};

}  // namespace tso
