/* Marks a function that both backends compile: C11 for the CPU, and CUDA for the device.
 * CUDA can also call a TW_CONSTANT one on the host and at compile time. */
#pragma once

#ifdef __CUDACC__
#define TW_PORTABLE static inline __device__
#define TW_CONSTANT static constexpr __host__ __device__
#else
#define TW_PORTABLE static inline
#define TW_CONSTANT static inline
#endif
