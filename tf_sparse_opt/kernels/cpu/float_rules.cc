#include "tf_sparse_opt/kernels/cpu/compile_rules.h"

template tso::CompiledRule<float> tso::FindRule(const std::string&);
