// Compiles only if the declarations in tf_c_api.h agree with the installed TensorFlow's headers.
#include <type_traits>

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/kernels_experimental.h"
#include "tensorflow/c/ops.h"

#define TSO_USE_TENSORFLOW_HEADERS
#include "tf_sparse_opt/kernels/tf/tf_c_api.h"

#define TSO_CHECK_FUNCTION(result, name, parameters)                    \
  static_assert(std::is_same_v<decltype(TF_##name), result parameters>, \
                "TF_" #name " has another signature in TensorFlow");
TSO_TF_FUNCTIONS(TSO_CHECK_FUNCTION)

#define TSO_CHECK_VALUE(name, value) \
  static_assert(name == value, #name " has another value in TensorFlow");
#include "enum_values.inc"

static_assert(sizeof(TF_Code) == sizeof(unsigned) && sizeof(TF_DataType) == sizeof(unsigned));

int main() {}
