// From TensorFlow's dtypes to those of the loops.
#pragma once

#include <optional>

#include "tf_sparse_opt/kernels/cpu/dtype.h"
#include "tf_sparse_opt/kernels/tf/tf_c_api.h"

namespace tso {

// The loops' name for a dtype of TensorFlow. Empty for a dtype that no loop takes.
inline std::optional<Dtype> ToDtype(TF_DataType dtype) {
  switch (dtype) {
    case TF_FLOAT:
      return Dtype::kFloat32;
    case TF_DOUBLE:
      return Dtype::kFloat64;
    case TF_HALF:
      return Dtype::kFloat16;
    case TF_BFLOAT16:
      return Dtype::kBFloat16;
    default:
      return std::nullopt;
  }
}

}  // namespace tso
