// A table and its slots: reading rows as they would be after their pending steps, and writing them.
#pragma once

#include "tf_sparse_opt/kernels/cuda/team.h"
#include "tf_sparse_opt/kernels/math/functor.h"
#include "tf_sparse_opt/kernels/math/half.h"
#include "tf_sparse_opt/kernels/math/idle_rules.h"

namespace tso::cuda {

// For each role of math/idle_rules.h, the index of the slot that has it, or -1.
template <int m, int v, int row_v, int u, int mean>
struct Roles {
  static constexpr int kM = m, kV = v, kRowV = row_v, kU = u, kMean = mean;
};

template <class TeamOfRow, class Stored, int kSlotCount, class Role, int kHistories>
struct Table {
  using Team = TeamOfRow;
  using T = typename Team::T;
  using Part = typename Team::Part;
  static constexpr int kSlots = kSlotCount;
  static constexpr bool kIs16Bit = sizeof(Stored) < sizeof(T);

  Stored* weights;
  T* master;
  uint32_t* rounding_key;
  T* slots[kMaxSlots];
  T* row_slot;
  float* stamps;  // Null if no step can be pending.
  T* factors;     // One set for each history.

  // What is stored once for a row.
  struct Row {
    int64_t id;
    float stamp;
    T slot;
  };
  // One lane's vector of a row's weights and of each slot.
  struct Parts {
    Part w, slots[kMaxSlots];
  };
  // What a row's pending steps do.
  struct Pending {
    idle::Factors<T> factors;
    bool any;
  };

  Row Open(int64_t id) const {
    return {id, stamps != nullptr ? stamps[id] : 0.0f, row_slot != nullptr ? row_slot[id] : T(0)};
  }

  // Returns what the row's pending steps do. It also catches up the per-row slot, in `row`.
  Pending PendingFor(Row& row) const {
    if (stamps == nullptr) return {};
    constexpr int kFactors = sizeof(idle::Factors<T>) / sizeof(T);
    const T* own = factors + idle::HistoryOf(row.stamp, kHistories) * kFactors;
    Pending pending{FromCoefficients<idle::Factors<T>>(own), false};
    pending.any = !pending.factors.ChangeNothing();
    if (Role::kRowV >= 0 && row_slot != nullptr && pending.any) pending.factors.BeginRow(row.slot);
    return pending;
  }

  Parts Load(int64_t id, int column) const {
    Parts parts;
    parts.w = Team::Load(weights, id, column);
    if constexpr (kIs16Bit) {
      if (master != nullptr) {
        const Part exact = Team::Load(master, id, column);
        Team::ForEachElement(
            [&](int i) { parts.w.at[i] = WithMaster<Stored>(parts.w.at[i], exact.at[i]); });
      }
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      if (slots[s] != nullptr) parts.slots[s] = Team::Load(slots[s], id, column);
    }
    return parts;
  }

  void CatchUp(const Pending& pending, Parts& parts) const {
    if (!pending.any) return;
    const idle::Factors<T>& idle = pending.factors;
    Team::ForEachElement([&](int i) {
      const auto slot = [&](int role) -> T& { return parts.slots[std::max(role, 0)].at[i]; };
      if (Has(Role::kV)) {
        idle.Move(parts.w.at[i], slot(Role::kM), slot(Role::kV));
      } else if (Has(Role::kM)) {
        idle.Move(parts.w.at[i], slot(Role::kM));
      } else {
        idle.Move(parts.w.at[i]);
      }
      if (Has(Role::kMean)) {
        idle.Fade(slot(Role::kU), slot(Role::kMean));
      } else if (Has(Role::kU)) {
        idle.Fade(slot(Role::kU));
      }
    });
  }

  bool Moves(const Parts& parts) const {
    bool moves = false;
    if constexpr (Role::kM >= 0) {
      Team::ForEachElement([&](int i) { moves |= parts.slots[Role::kM].at[i] != 0; });
    }
    return moves;
  }

  void Store(int64_t id, int column, const Parts& parts) const {
    if constexpr (kIs16Bit) {
      auto rounded = Vector<Stored, sizeof(Part) / sizeof(T)>{};
      if (master != nullptr) {
        Team::At(master, id, column) = parts.w;
        Team::ForEachElement([&](int i) { rounded.at[i] = Stored::Nearest(parts.w.at[i]); });
      } else {
        const uint32_t counter = *rounding_key + static_cast<uint32_t>(id * Team::kWidth + column);
        Team::ForEachElement([&](int i) {
          rounded.at[i] = RoundStochastically<Stored>(parts.w.at[i], counter + i);
        });
      }
      Team::At(weights, id, column) = rounded;
    } else {
      Team::At(weights, id, column) = parts.w;
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) Team::At(slots[s], id, column) = parts.slots[s];
  }

  // Stores the row's stamp and per-row slot. Every lane of the team must call this, since each has
  // read what one of them now writes.
  void Close(const Row& row, float stamp) const {
    if (stamps == nullptr && row_slot == nullptr) return;
    Team::Wait();
    if (!Team::Leads()) return;
    if (stamps != nullptr) stamps[row.id] = stamp;
    if (row_slot != nullptr) row_slot[row.id] = row.slot;
  }

 private:
  bool Has(int role) const { return role >= 0 && slots[role] != nullptr; }
};

}  // namespace tso::cuda
