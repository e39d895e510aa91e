// What happens when the library loads: find TensorFlow's C API, then register the ops.
#include <dlfcn.h>

#include "tf_sparse_opt/kernels/tf/op.h"

namespace tso {
namespace {

#ifdef __APPLE__
constexpr char kFramework[] = "@rpath/libtensorflow_framework.2.dylib";
#else
constexpr char kFramework[] = "libtensorflow_framework.so.2";
#endif

bool FindApi() {
  void* framework = dlopen(kFramework, RTLD_NOW | RTLD_NOLOAD);
  if (framework == nullptr) return false;
#define TSO_FIND(result, name, parameters)                                      \
  tf.name = reinterpret_cast<decltype(tf.name)>(dlsym(framework, "TF_" #name)); \
  if (tf.name == nullptr) return false;
  TSO_TF_FUNCTIONS(TSO_FIND)
#undef TSO_FIND
  return true;
}

// Without the API nothing is registered, which the Python loader reports.
[[maybe_unused]] const bool registered = [] {
  if (!FindApi()) return false;
  RegisterAdmitOp();
  RegisterBagOps();
  RegisterGroupOp();
  RegisterInvalidateOp();
  RegisterLookupOps();
  RegisterStepOps();
  RegisterCatchUpOps();
  return true;
}();

}  // namespace
}  // namespace tso
