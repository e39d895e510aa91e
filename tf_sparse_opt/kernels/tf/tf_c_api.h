// The part of TensorFlow's C API that the kernels use.
//
// Declaring it here lets the library build without TensorFlow. The functions are looked up in the
// TensorFlow that the process has already loaded, so one binary serves every version.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef TSO_USE_TENSORFLOW_HEADERS
struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;
struct TF_VariableInputLockHolder;

enum TF_Code : unsigned { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 };

enum TF_DataType : unsigned {
  TF_FLOAT = 1,
  TF_DOUBLE = 2,
  TF_INT32 = 3,
  TF_INT64 = 9,
  TF_BOOL = 10,
  TF_BFLOAT16 = 14,
  TF_HALF = 19,
  TF_UINT32 = 22,
};
#endif

namespace tso {

using CopyFn = void (*)(TF_OpKernelContext*, TF_Tensor*, TF_Tensor*);
using CreateFn = void* (*)(TF_OpKernelConstruction*);
using ComputeFn = void (*)(void*, TF_OpKernelContext*);
using DeleteFn = void (*)(void*);
using ShapeFn = void (*)(TF_ShapeInferenceContext*, TF_Status*);

// X(result, name without "TF_", parameters)
#define TSO_TF_FUNCTIONS(X)                                                                      \
  X(TF_Status*, NewStatus, ())                                                                   \
  X(void, DeleteStatus, (TF_Status*))                                                            \
  X(void, SetStatus, (TF_Status*, TF_Code, const char*))                                         \
  X(TF_Code, GetCode, (const TF_Status*))                                                        \
  X(const char*, Message, (const TF_Status*))                                                    \
  X(size_t, DataTypeSize, (TF_DataType))                                                         \
  X(void, DeleteTensor, (TF_Tensor*))                                                            \
  X(TF_DataType, TensorType, (const TF_Tensor*))                                                 \
  X(int, NumDims, (const TF_Tensor*))                                                            \
  X(int64_t, Dim, (const TF_Tensor*, int))                                                       \
  X(int64_t, TensorElementCount, (const TF_Tensor*))                                             \
  X(size_t, TensorByteSize, (const TF_Tensor*))                                                  \
  X(void*, TensorData, (const TF_Tensor*))                                                       \
  X(TF_OpDefinitionBuilder*, NewOpDefinitionBuilder, (const char*))                              \
  X(void, OpDefinitionBuilderAddAttr, (TF_OpDefinitionBuilder*, const char*))                    \
  X(void, OpDefinitionBuilderAddInput, (TF_OpDefinitionBuilder*, const char*))                   \
  X(void, OpDefinitionBuilderAddOutput, (TF_OpDefinitionBuilder*, const char*))                  \
  X(void, OpDefinitionBuilderSetIsStateful, (TF_OpDefinitionBuilder*, bool))                     \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, (TF_OpDefinitionBuilder*, tso::ShapeFn)) \
  X(void, ShapeInferenceContextSetUnknownShape, (TF_ShapeInferenceContext*, TF_Status*))         \
  X(void, RegisterOpDefinition, (TF_OpDefinitionBuilder*, TF_Status*))                           \
  X(TF_KernelBuilder*, NewKernelBuilder,                                                         \
    (const char*, const char*, tso::CreateFn, tso::ComputeFn, tso::DeleteFn))                    \
  X(void, KernelBuilder_HostMemory, (TF_KernelBuilder*, const char*))                            \
  X(void, AssignVariable, (TF_OpKernelContext*, int, int, bool, tso::CopyFn, TF_Status*))        \
  X(void, RegisterKernelBuilder, (const char*, TF_KernelBuilder*, TF_Status*))                   \
  X(void, OpKernelConstruction_Failure, (TF_OpKernelConstruction*, TF_Status*))                  \
  X(void, OpKernelConstruction_GetAttrSize,                                                      \
    (TF_OpKernelConstruction*, const char*, int32_t*, int32_t*, TF_Status*))                     \
  X(void, OpKernelConstruction_GetAttrString,                                                    \
    (TF_OpKernelConstruction*, const char*, char*, size_t, TF_Status*))                          \
  X(void, OpKernelConstruction_GetAttrStringList,                                                \
    (TF_OpKernelConstruction*, const char*, char**, size_t*, int, void*, size_t, TF_Status*))    \
  X(void, OpKernelConstruction_GetAttrInt64,                                                     \
    (TF_OpKernelConstruction*, const char*, int64_t*, TF_Status*))                               \
  X(void, OpKernelConstruction_GetAttrInt64List,                                                 \
    (TF_OpKernelConstruction*, const char*, int64_t*, int, TF_Status*))                          \
  X(void, OpKernelConstruction_GetAttrBool,                                                      \
    (TF_OpKernelConstruction*, const char*, unsigned char*, TF_Status*))                         \
  X(void, OpKernelConstruction_GetAttrType,                                                      \
    (TF_OpKernelConstruction*, const char*, TF_DataType*, TF_Status*))                           \
  X(void, OpKernelContext_Failure, (TF_OpKernelContext*, TF_Status*))                            \
  X(void, GetInput, (TF_OpKernelContext*, int, TF_Tensor**, TF_Status*))                         \
  X(TF_Tensor*, AllocateOutput,                                                                  \
    (TF_OpKernelContext*, int, TF_DataType, const int64_t*, int, size_t, TF_Status*))            \
  X(void, MaybeLockVariableInputMutexesInOrder,                                                  \
    (TF_OpKernelContext*, bool, bool, const int*, size_t, tso::CopyFn,                           \
     TF_VariableInputLockHolder**, TF_Status*))                                                  \
  X(void, GetInputTensorFromVariable,                                                            \
    (TF_OpKernelContext*, int, bool, bool, bool, tso::CopyFn, TF_Tensor**, TF_Status*))          \
  X(void, ReleaseVariableInputLockHolder, (TF_VariableInputLockHolder*))

struct Api {
#define TSO_DECLARE(result, name, parameters) result(*name) parameters;
  TSO_TF_FUNCTIONS(TSO_DECLARE)
#undef TSO_DECLARE
};

// Filled in when the library loads, before any op is registered.
inline Api tf;

}  // namespace tso
