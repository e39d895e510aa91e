// What the attributes of an op say about the variables that it serves.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tf_sparse_opt/kernels/cpu/grouping.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"
#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {

struct Described {
  Described(const std::string& name, const Shape& shape) : name(name), shape(shape) {
    for (int64_t size : shape) {
      Require(size >= 0 && !__builtin_mul_overflow(elements, size, &elements),
              "Not a valid shape: ", shape);
    }
  }
  // Describes the variable of an op that has only one. It must not be a scalar.
  explicit Described(const Attributes& attributes)
      : Described(attributes.String("variable_name"), attributes.Ints("variable_shape")) {
    Require(!shape.empty(), "Variable '", name, "' is a scalar, so it has no rows.");
  }

  int64_t Rows() const { return shape.empty() ? 1 : shape[0]; }
  int64_t Width() const { return Rows() == 0 ? 0 : elements / Rows(); }

  void RequireInRange(const int64_t* ids, int64_t count, int axis = 0) const {
    if (const std::optional<int64_t> bad = FirstOutOfRange(ids, count, shape[axis])) {
      Require(false, "Index ", *bad, " is out of range for variable '", name, "', which has ",
              shape[axis], axis == 0 ? " rows." : " columns.");
    }
  }

  std::string name;
  Shape shape;
  int64_t elements = 1;
};

#define TSO_ONE_VARIABLE "variable_name: string", "variable_shape: list(int)", "threads: int >= 0"
// `sizes` has the shapes one after another.
#define TSO_MANY_VARIABLES \
  "names: list(string)", "ranks: list(int)", "sizes: list(int)", "threads: int >= 0"

inline int Threads(const Attributes& attributes) {
  return std::min<int64_t>(attributes.Int("threads"), kMostThreads);
}

// A list of integers that has an item for each variable.
inline Shape ForEachVariable(const Attributes& attributes, const char* list) {
  Require(attributes.Length(list) == attributes.Length("names"), "`", list,
          "` must have an item for each variable.");
  return attributes.Ints(list);
}

inline std::vector<Described> DescribeAll(const Attributes& attributes) {
  const Shape ranks = ForEachVariable(attributes, "ranks"), sizes = attributes.Ints("sizes");
  std::vector<Described> all;
  auto next = sizes.begin();
  for (const std::string& name : attributes.Strings("names")) {
    const int64_t rank = ranks[all.size()];
    Require(rank >= 0 && rank <= sizes.end() - next, "Variable '", name, "' lacks a shape.");
    all.emplace_back(name, Shape(next, next + rank));
    next += rank;
  }
  return all;
}

}  // namespace tso
