// A team: the lanes of one warp that share a row, each with a vector of it at a time.
//
// A kernel is a struct of pointers with a `Run`. Each pointer that the launch does not set is null.
// Work is cut by size alone and then handed to teams in turn, so no result depends on the grid.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tso::cuda {

constexpr int kWarp = 32, kWidestLoad = 16;

template <class E, int kSize>
struct alignas(sizeof(E) * kSize < kWidestLoad ? sizeof(E) * kSize : kWidestLoad) Vector {
  E at[kSize];
};

// The arithmetic is in `Number`. `kVector` divides `kColumns`, and `kLanes` is a power of two.
template <class Number, int kColumns, int kVector, int kLanes>
struct Team {
  using T = Number;
  using Part = Vector<T, kVector>;
  static constexpr int kWidth = kColumns, kStride = kVector * kLanes;

  static uint32_t InBlock() { return threadIdx.x / kLanes; }
  static uint32_t PerBlock() { return blockDim.x / kLanes; }
  static bool Leads() { return threadIdx.x % kLanes == 0; }

  template <class Visit>
  static void ForEachTask(uint32_t tasks, const Visit& visit) {
    const uint32_t teams = gridDim.x * PerBlock();
    for (uint32_t task = blockIdx.x * PerBlock() + InBlock(); task < tasks; task += teams) {
      visit(task);
    }
  }

  // Gives the first column of each of this lane's vectors. Neighbours load neighbouring memory.
  template <class Visit>
  static void ForEachColumn(const Visit& visit) {
#pragma unroll 1
    for (int first = 0; first < kWidth; first += kStride) {
      const int column = first + threadIdx.x % kLanes * kVector;
      if (kWidth % kStride == 0 || column < kWidth) visit(column);
    }
  }

  template <class Visit>
  static void ForEachElement(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) visit(i);
  }

  // The vector at that place of a matrix.
  template <class E>
  static Vector<E, kVector>& At(E* data, int64_t row, int column) {
    return *reinterpret_cast<Vector<E, kVector>*>(data + row * kWidth + column);
  }

  template <class E>
  static Part Load(E* data, int64_t row, int column) {
    const Vector<E, kVector> stored = At(data, row, column);
    Part part;
    ForEachElement([&](int i) { part.at[i] = static_cast<T>(stored.at[i]); });
    return part;
  }

  // Every lane of the team must call `Sum` and `Wait`. All lanes get the same sum.
  template <class E>
  static E Sum(E value) {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(Mask(), value, distance);
    }
    return value;
  }
  static void Wait() { __syncwarp(Mask()); }

 private:
  static uint32_t Mask() {
    return ~0u >> (kWarp - kLanes) << threadIdx.x % kWarp / kLanes * kLanes;
  }
};

// Calls `use(load(i))` in order, with the loads of a batch in flight together.
template <int kBatch, class Load, class Use>
void InBatches(uint32_t begin, uint32_t end, const Load& load, const Use& use) {
#pragma unroll 1
  for (; begin < end; begin += kBatch) {
    decltype(load(begin)) items[kBatch];
    // Loading the last item again costs less than a branch, which would wait for the load before.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) items[i] = load(std::min(begin + i, end - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (begin + i < end) use(items[i]);
    }
  }
}

}  // namespace tso::cuda
