// The kernels for AVX-512F.
#include "avx512.h"

#include "kernels.h"
