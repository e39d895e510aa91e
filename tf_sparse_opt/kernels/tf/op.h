// C++ manners for TensorFlow's C API: owned tensors, errors as exceptions, op registration.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "tf_sparse_opt/kernels/tf/tf_c_api.h"

namespace tso {

void RegisterAdmitOp();
void RegisterBagOps();
void RegisterGroupOp();
void RegisterInvalidateOp();
void RegisterLookupOps();
void RegisterStepOps();
void RegisterCatchUpOps();

using Shape = std::vector<int64_t>;

inline std::string Text(const std::string& text) { return text; }
inline std::string Text(int64_t number) { return std::to_string(number); }
inline std::string Text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + Text(size);
  return "[" + text + "]";
}

struct Error : std::runtime_error {
  Error(TF_Code code, const std::string& message) : std::runtime_error(message), code(code) {}
  TF_Code code;
};

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(TF_INVALID_ARGUMENT, (Text(parts) + ...));
}

class Status {
 public:
  TF_Status* get() const { return status_.get(); }
  void Check() const {
    if (tf.GetCode(get()) != TF_OK) throw Error(tf.GetCode(get()), tf.Message(get()));
  }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_{tf.NewStatus(), tf.DeleteStatus};
};

class Tensor {
 public:
  explicit Tensor(TF_Tensor* tensor) : tensor_(tensor, tf.DeleteTensor) {}

  const TF_Tensor* get() const { return tensor_.get(); }
  TF_DataType dtype() const { return tf.TensorType(tensor_.get()); }
  int64_t size() const { return tf.TensorElementCount(tensor_.get()); }
  size_t bytes() const { return tf.TensorByteSize(tensor_.get()); }

  Shape shape() const {
    Shape shape(tf.NumDims(tensor_.get()));
    for (size_t i = 0; i < shape.size(); ++i) shape[i] = tf.Dim(tensor_.get(), i);
    return shape;
  }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(tf.TensorData(tensor_.get()));
  }

  template <class T>
  T scalar() const {
    Require(size() == 1, "Expected a scalar. Received shape ", shape());
    return *data<T>();
  }

 private:
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> tensor_;
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* node) : node_(node) {}

  int64_t Int(const char* name) const { return Get(tf.OpKernelConstruction_GetAttrInt64, name); }
  bool Bool(const char* name) const { return Get(tf.OpKernelConstruction_GetAttrBool, name); }

  TF_DataType Type(const char* name) const {
    return Get(tf.OpKernelConstruction_GetAttrType, name);
  }
  int Length(const char* list) const { return std::max(Sizes(list).first, 0); }

  std::string String(const char* name) const {
    std::string value(Sizes(name).second, '\0');
    tf.OpKernelConstruction_GetAttrString(node_, name, value.data(), value.size(), status_.get());
    status_.Check();
    return value;
  }

  std::vector<std::string> Strings(const char* name) const {
    const int count = Length(name);
    std::vector<char*> starts(count);
    std::vector<size_t> lengths(count);
    std::string storage(std::max(Sizes(name).second, 0), '\0');
    tf.OpKernelConstruction_GetAttrStringList(node_, name, starts.data(), lengths.data(), count,
                                              storage.data(), storage.size(), status_.get());
    status_.Check();
    std::vector<std::string> values;
    for (int i = 0; i < count; ++i) values.emplace_back(starts[i], lengths[i]);
    return values;
  }

  Shape Ints(const char* name) const {
    Shape value(std::max(Sizes(name).first, 0));
    tf.OpKernelConstruction_GetAttrInt64List(node_, name, value.data(), value.size(),
                                             status_.get());
    status_.Check();
    return value;
  }

 private:
  template <class T>
  T Get(void (*getter)(TF_OpKernelConstruction*, const char*, T*, TF_Status*),
        const char* name) const {
    T value{};
    getter(node_, name, &value, status_.get());
    status_.Check();
    return value;
  }

  // The number of items in a list, and of bytes in a string.
  std::pair<int32_t, int32_t> Sizes(const char* name) const {
    int32_t items = 0, bytes = 0;
    tf.OpKernelConstruction_GetAttrSize(node_, name, &items, &bytes, status_.get());
    status_.Check();
    return {items, bytes};
  }

  TF_OpKernelConstruction* node_;
  Status status_;
};

// One execution of an op. Variables that it locks stay locked until it ends.
class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}

  Tensor Input(int index) const {
    TF_Tensor* tensor = nullptr;
    tf.GetInput(context_, index, &tensor, status_.get());
    status_.Check();
    return Tensor(tensor);
  }

  Tensor Output(int index, TF_DataType dtype, const Shape& shape) const {
    size_t bytes = tf.DataTypeSize(dtype);
    for (int64_t size : shape) bytes *= size;
    Tensor tensor(tf.AllocateOutput(context_, index, dtype, shape.data(), shape.size(), bytes,
                                    status_.get()));
    status_.Check();
    return tensor;
  }

  // Puts one input in the place of what the variable at another holds, whatever its dtype.
  void Assign(int variable, int value) const {
    tf.AssignVariable(context_, variable, value, false, Copy, status_.get());
    status_.Check();
  }

  // The buffers of the variables that are the first `count` inputs, locked and shared with no
  // reader. If `sparse`, they enter the mode in which dense reads copy a variable. If not, those
  // that are in that mode are copied here.
  //
  // An assignment frees a buffer, and a checkpoint leaves that mode, whenever the lock is free. So
  // the mode is entered by the call that locks; fetching a buffer would lock again to enter it.
  // Entering it may replace the buffer, so even an op that only reads takes the lock alone.
  const std::vector<Tensor>& Variables(int count, bool sparse = true) {
    Lock(count, sparse);
    buffers_.reserve(count);
    for (int i = 0; i < count; ++i) buffers_.push_back(Variable(i, sparse));
    return buffers_;
  }

 private:
  // TensorFlow mistakes positions in this list for input numbers, so variables must come first
  // in every op.
  void Lock(int count, bool sparse) {
    std::vector<int> inputs(count);
    std::iota(inputs.begin(), inputs.end(), 0);
    TF_VariableInputLockHolder* lock = nullptr;
    tf.MaybeLockVariableInputMutexesInOrder(context_, true, sparse, inputs.data(), count, Copy,
                                            &lock, status_.get());
    lock_.reset(lock);
    status_.Check();
  }

  Tensor Variable(int index, bool sparse) const {
    TF_Tensor* tensor = nullptr;
    tf.GetInputTensorFromVariable(context_, index, true, false, sparse, Copy, &tensor,
                                  status_.get());
    status_.Check();
    Require(tensor != nullptr, "Input ", index, " is not a live variable.");
    return Tensor(tensor);
  }

  static void Copy(TF_OpKernelContext*, TF_Tensor* source, TF_Tensor* target) {
    const Tensor from(source), to(target);
    const bool plain = tf.DataTypeSize(from.dtype()) != 0;
    if (plain && from.bytes() != 0) std::memcpy(to.data(), from.data(), from.bytes());
  }

  TF_OpKernelContext* context_;
  Status status_;
  std::unique_ptr<TF_VariableInputLockHolder, void (*)(TF_VariableInputLockHolder*)> lock_{
      nullptr, tf.ReleaseVariableInputLockHolder};
  std::vector<Tensor> buffers_;
};

// Runs `body`, and hands what it throws to `fail`: no exception may cross into TensorFlow.
template <class Context, class Body>
void Guard(Context* context, void (*fail)(Context*, TF_Status*), const Body& body) {
  const auto report = [&](TF_Code code, const char* message) {
    const Status status;
    tf.SetStatus(status.get(), code, message);
    fail(context, status.get());
  };
  try {
    body();
  } catch (const Error& error) {
    report(error.code, error.what());
  } catch (const std::exception& error) {
    report(TF_RESOURCE_EXHAUSTED, error.what());
  }
}

using Specs = std::initializer_list<const char*>;

// `on_host` names the inputs that stay in the host's memory.
template <class Kernel>
void RegisterKernel(const char* name, const char* device, Specs on_host) {
  const CreateFn create = [](TF_OpKernelConstruction* node) {
    void* kernel = nullptr;
    Guard(node, tf.OpKernelConstruction_Failure, [&] { kernel = new Kernel(Attributes(node)); });
    return kernel;
  };
  const ComputeFn compute = [](void* kernel, TF_OpKernelContext* context) {
    Guard(context, tf.OpKernelContext_Failure, [&] {
      Call call(context);
      static_cast<Kernel*>(kernel)->Compute(call);
    });
  };
  const DeleteFn destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  TF_KernelBuilder* builder = tf.NewKernelBuilder(name, device, create, compute, destroy);
  for (const char* input : on_host) tf.KernelBuilder_HostMemory(builder, input);
  tf.RegisterKernelBuilder(name, builder, Status().get());
}

// Registers an op with `Kernel` as its CPU kernel: a class constructed from `Attributes` that has
// `void Compute(Call&)`. Python sets the shapes of the outputs.
template <class Kernel>
void Register(const char* name, bool stateful, Specs inputs, Specs outputs, Specs attributes) {
  const Status status;
  TF_OpDefinitionBuilder* op = tf.NewOpDefinitionBuilder(name);
  for (const char* spec : inputs) tf.OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) tf.OpDefinitionBuilderAddOutput(op, spec);
  for (const char* spec : attributes) tf.OpDefinitionBuilderAddAttr(op, spec);
  tf.OpDefinitionBuilderSetIsStateful(op, stateful);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(op, status.get());
  RegisterKernel<Kernel>(name, "CPU", {});
}

}  // namespace tso
