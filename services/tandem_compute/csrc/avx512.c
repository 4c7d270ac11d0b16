// The kernels for AVX-512 F and BW.
#include "avx512.h"

#include "kernels.h"
