// Every file whose name ends in cpu.cpp is compiled once per instruction set, into a namespace of that name.
// This header picks between those builds at run time.
#pragma once

#include <string>
#include <vector>

namespace lowshot {

enum class Isa { portable, avx2, avx512 };

Isa active_isa();
std::string active_isa_name();
std::vector<std::string> supported_isa_names();
void select_isa(const std::string& name);

}  // namespace lowshot

#define LOWSHOT_DECLARE_PER_ISA(...) \
  namespace portable {               \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx2 {                   \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx512 {                 \
  __VA_ARGS__;                       \
  }

#ifdef __x86_64__
#define LOWSHOT_DISPATCH(...)                        \
  (active_isa() == Isa::avx512 ? avx512::__VA_ARGS__ \
   : active_isa() == Isa::avx2 ? avx2::__VA_ARGS__   \
                               : portable::__VA_ARGS__)
#else
#define LOWSHOT_DISPATCH(...) portable::__VA_ARGS__
#endif
