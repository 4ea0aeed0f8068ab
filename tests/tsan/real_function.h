#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

namespace parley::tsan {

// The library's own function, which one in this folder has replaced. A method's first parameter is
// its object.
template <typename Signature>
Signature* RealFunction(const char* symbol) {
  void* found = dlsym(RTLD_NEXT, symbol);
  if (found == nullptr) {
    std::fprintf(stderr, "no library has %s; tests/tsan is written for Debian 12's\n", symbol);
    std::abort();
  }
  return reinterpret_cast<Signature*>(found);
}

}  // namespace parley::tsan
