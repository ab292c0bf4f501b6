#include "tests/mla/trial.h"

bool open_place(place *out, int index) {
    *out = host;
    return index == 0;
}
