/* Marks a function that both backends compile: C11 for the CPU, and CUDA for the device. */
#pragma once

#ifdef __CUDACC__
#define TW_PORTABLE static inline __device__
#else
#define TW_PORTABLE static inline
#endif
