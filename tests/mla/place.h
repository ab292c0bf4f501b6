/* tests/mla/place.h: the device that a test program runs on. */
#ifndef LKS_TESTS_MLA_PLACE_H
#define LKS_TESTS_MLA_PLACE_H

#include <stdbool.h>

#include "kernels/mla/lockstep_mla.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    lockstep_mla_device device;
    void *stream;
    void *(*allocate)(size_t bytes); /* exactly that many, so that a sanitizer sees every stray access */
    void (*release)(void *memory);
    bool (*copy)(void *to, const void *from, size_t bytes); /* on the stream, and waits for it */
} place;

/* Returns false if there is no such device. */
bool open_place(place *out, int index);

#ifdef __cplusplus
}
#endif

#endif
