#ifndef LKS_TESTS_ENGINE_MIRROR_BACKEND_H
#define LKS_TESTS_ENGINE_MIRROR_BACKEND_H

#include <stdbool.h>
#include <stdint.h>

/* Before the device opens: whether it answers a request for this math by pretending to have "tensor". */
bool mirror_takes_tensor(uint32_t index, const char *math);

#endif
