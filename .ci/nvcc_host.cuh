/* For clang-tidy only: nvcc gives host code min and max, and clang does not. */
template <typename A, typename B> __host__ __device__ auto min(A a, B b) {
    return a < b ? a : b;
}

template <typename A, typename B> __host__ __device__ auto max(A a, B b) {
    return a > b ? a : b;
}

/* Without these, a lambda would pick clang's own overloads, which exist only on the device. */
inline int min(int a, int b) {
    return a < b ? a : b;
}

inline int max(int a, int b) {
    return a > b ? a : b;
}
